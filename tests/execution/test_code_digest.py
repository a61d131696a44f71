"""Stored results are reused only for the same code and settings, even if outputs agree."""

import hashlib
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torchscript
from torch import nn
from toys import WrappedModel, create_linear_problem

import foveate
from foveate import FoveateError
from foveate.execution.code_digest import OPAQUE_KEY, digest_code

pytestmark = pytest.mark.usefixtures("module_short_protocol")

MODEL, IMAGES, LABELS = create_linear_problem(count=3, shape=(3, 8, 8))
QUICK_OPTIONS = {"eps": 0.1, "minimal": False, "effort": "quick", "foveations": "none"}


class Thresholded(nn.Module):
    """No image that a run uses reaches `threshold`, so outputs do not reveal it."""

    def __init__(self, threshold):
        super().__init__()
        self.network, self.threshold = MODEL, threshold

    def forward(self, images):
        return self.network(images) * (images.mean((1, 2, 3)) < self.threshold)[:, None]


def execute_source(source, **variables):
    exec(source, namespace := {"__name__": "__main__", "nn": nn, "torch": torch} | variables)
    return namespace["target"]


def darken_images(model, images, labels, eps, eps_fraction):
    return (images - eps_fraction * eps).clamp(0, 1)


def attach_hook(value):
    model = nn.Sequential(MODEL)
    model.register_forward_hook(lambda module, inputs, logits: logits.clamp_max(value))
    return model


def register_buffer(value):
    model = nn.Sequential(MODEL)
    model.register_buffer("limit", torch.tensor(float(value)), persistent=False)
    return model


BUILDERS = {
    "an attribute": Thresholded,
    "a closure": lambda value: WrappedModel(MODEL, after=lambda logits: logits.clamp_max(value)),
    "a default": lambda value: execute_source(f"def target(x, limit={value}): return x"),
    "a constant": lambda value: execute_source(f"def target(x): return x * {value}"),
    "an operator": lambda value: execute_source(f"def target(x): return x {'+-'[value % 2]} 1"),
    "a global": lambda value: execute_source("def target(x): return x * LIMIT", LIMIT=value),
    "a dict's entry": lambda value: execute_source(
        "def target(x): return x * C['a']", C={"a": value}
    ),
    "a helper": lambda value: execute_source(f"def f(): return {value}\ndef target(x): return f()"),
    "a method": lambda value: execute_source(
        f"class M(nn.Module):\n  def f(self): return {value}\nclass N(M): pass\ntarget = N()"
    ),
    "a class attribute": lambda value: execute_source(
        f"class M(nn.Module): limit = {value}\ntarget = M()"
    ),
    "a partial": lambda value: partial(darken_images, eps_fraction=value),
    "a hook": attach_hook,
    "a buffer that is not stored": register_buffer,
    "a library's layer": lambda value: nn.Sequential(MODEL, nn.Hardtanh(-value, value)),
    "a patch's size": lambda value: foveate.PatchProof(MODEL, patch=value),
    "a certificate's setting": lambda value: foveate.PatchProof(MODEL, patch=2, doubt=value),
    "a foveation": lambda value: foveate.Foveated(MODEL, foveate.RandomCrop(fixations=value)),
    "an attack's setting": lambda value: foveate.PGD(steps=value),
    "a script": lambda value: torchscript.script(Thresholded(float(value))),
    "a compiled model": lambda value: torch.compile(Thresholded(value), backend="eager"),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("change", BUILDERS)
def test_digest_changes_only_with_code_or_settings(change):
    first, repeated, other = (digest_code(BUILDERS[change](value)) for value in (2, 2, 3))
    assert first == repeated != other
    assert OPAQUE_KEY not in first


def test_digest_ignores_comments_and_training_mode():
    plain, commented = (
        execute_source(f"{c}def target(x):\n  {c}  return x") for c in ("", "# note\n")
    )
    assert digest_code(plain) == digest_code(commented)
    assert digest_code(nn.Dropout().train()) == digest_code(nn.Dropout().eval())


def test_named_file_is_digested_by_content(tmp_path):
    digests = []
    for content in "aab":
        (path := tmp_path / "graph.onnx").write_text(content)
        digests.append(digest_code(Thresholded(str(path))))
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_digests_are_equal_across_processes():
    program = (
        "import test_code_digest as t\n"
        'source = \'def target(x): return x in {"a", "b", "c"} | S\'\n'
        "target = t.execute_source(source, S=set('abcdef'))\n"
        "print([t.digest_code(root) for root in (target, *(b(2) for b in t.BUILDERS.values()))])"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment)
    lines = []
    exec(program, {"print": lines.append})
    assert output.decode().strip() == str(lines[0])


CHANGES = {
    "Thresholded.threshold": lambda value: {"model": Thresholded(value)},
    "attack 'darken_images'": lambda value: {
        "model": MODEL,
        "attacks": partial(darken_images, eps_fraction=1 / value),
    },
    "the code of target": lambda value: {
        "model": MODEL,
        "attacks": execute_source(
            f"def target(model, images, labels, eps): return images + 0 * eps * {value}"
        ),
    },
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_code_recomputes_or_is_rejected_by_name(change, tmp_path, monkeypatch):
    def run_audit(value, **options):
        return foveate.audit(
            (IMAGES, LABELS), **CHANGES[change](value), **QUICK_OPTIONS, **options
        ).folder

    monkeypatch.chdir(tmp_path)
    first = run_audit(2)
    assert run_audit(3) != first == run_audit(2)
    with pytest.raises(FoveateError, match=change):
        run_audit(3, out=first)


def test_audit_resumes_with_call_counters(tmp_path):
    calls = []

    def attack(model, images, labels, eps):
        calls.append("attack")
        return images

    batch_sizes = []
    model = WrappedModel(MODEL, before=lambda images: batch_sizes.append(len(images)) or images)
    for _ in range(2):
        model(IMAGES)
        foveate.audit(
            (IMAGES, LABELS), model, attacks=attack, out=tmp_path, **QUICK_OPTIONS | {"eps": 1e-6}
        )
    assert len(calls) == 1


def test_opaque_object_prevents_reuse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Thresholded(2)
    model.session = hashlib.md5()
    assert (
        len({foveate.audit((IMAGES, LABELS), model, **QUICK_OPTIONS).folder for _ in range(2)}) == 2
    )
