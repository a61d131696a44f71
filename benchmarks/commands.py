"""Time each command and its Python function on a small and a large input, each in a new process.

`leaderboard` and `reproduce` are left out, since they repeat `train` and `audit` for hours.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from common import build_command, create_parser, merge_results, time_call

MODEL = "regnety_002.pycls_in1k"  # nothing was tuned on it


def list_cases(options):
    """Return each command's positional argument and options, for a small and a large input."""
    data, model = str(options.data), {"model": MODEL}
    photo = str(min(options.data.rglob("*.JPEG")))
    crop = model | {"foveation": "random-crop"}
    audit = model | {"foveation": "none", "eps": "1/255"}
    patch = model | {"patch": 32, "attack_first": 1, "effort": "quick"}
    training = {"preset": "small", "epochs": 1}
    return {
        "predict": [(photo, crop), (data, crop | {"first": 200})],
        "show": [(photo, crop), (photo, model | {"foveation": "all"})],
        "attack": [(data, audit | {"limit": count}) for count in (2, 50)],
        "audit": [(data, audit | {"limit": count}) for count in (2, 16)],
        "report": [("audit-0", {}), ("audit-1", {})],
        "certify": [(data, patch | {"limit": count}) for count in (1, 4)],
        "export": [(None, model), (None, model | {"foveation": "saliency-crop"})],
        "train": [
            (str(options.training_data), training | {"width": width}) for width in (0.0625, 0.25)
        ],
    }


def build_commands(name, argument, settings, index):
    """Return the command lines for the `foveate` command, and for a script that calls it."""
    suffix = {"show": ".png", "export": ".onnx"}.get(name, "")
    if name not in ("predict", "report"):
        settings = settings | {"out": f"{name}-{index}{suffix}"}
    arguments = [argument] if argument else []
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    if name == "audit":
        settings["foveations"] = settings.pop("foveation")
    function = "write_report" if name == "report" else name
    script = f"import foveate; foveate.{function}(*{arguments!r}, **{settings!r})"
    return {
        "command": build_command(name, *arguments, *flags),
        "python": [sys.executable, "-c", script],
    }


def main():
    parser = create_parser(__doc__, image_count=None)
    parser.add_argument("training_data", type=Path, help="a data set for foveate train")
    parser.add_argument("--only", nargs="+", help="the commands to time")
    options = parser.parse_args()
    options.data, options.training_data = options.data.resolve(), options.training_data.resolve()
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        directories = {"command": first, "python": second}
        for name, cases in list_cases(options).items():
            for index, case in enumerate(cases if name in (options.only or [name]) else ()):
                row = {"task": name, "input": ("small", "large")[index]}
                for interface, command in build_commands(name, *case, index).items():
                    settings = {"cwd": directories[interface], "capture_output": True}
                    seconds, _ = time_call(subprocess.run, command, check=True, **settings)
                    row[f"{interface}_seconds"] = seconds
                merge_results("commands", options, [row], ["task", "input"])


if __name__ == "__main__":
    main()
