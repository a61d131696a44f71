"""Measure the time and peak memory of `foveate audit` on a small network, at two dataset sizes."""

import os
import subprocess
import sys
import tempfile
from statistics import median

from common import RUN_COUNT, build_command, create_parser, save_results, time_call


def measure_peak_megabytes(command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The audit failed.")
    return usage.ru_maxrss / 1024


def measure_audit(options, count):
    """Return the seconds and peak megabytes of an audit of `count` images."""
    flags = ["--model", options.model, "--limit", count, "--size", options.size]
    flags += ["--foveation", "none", "--eps", "32/255", "--no-minimal", "--device", options.device]
    with tempfile.TemporaryDirectory() as directory:
        command = build_command("audit", options.data, *flags, "--out", directory)
        return time_call(measure_peak_megabytes, command)


def main():
    parser = create_parser(__doc__, image_count=5000)
    parser.add_argument("--model", required=True, help="a run or checkpoint of foveate train")
    parser.add_argument("--size", type=int, default=96, help="the model's input size in pixels")
    options, rows = parser.parse_args(), []
    for count in (options.images // 10, options.images):
        measurements = [measure_audit(options, count) for _ in range(RUN_COUNT)]
        seconds, megabytes = map(median, zip(*measurements, strict=True))
        rows.append({"images": count, "seconds": seconds, "peak_megabytes": megabytes})
    save_results("scale", options, rows)


if __name__ == "__main__":
    main()
