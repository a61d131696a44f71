"""Device selection and MPS support, tested without those devices."""

import re
from pathlib import Path

import pytest
import torch
import torchgen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import foveate
from foveate import FoveateError
from foveate.core.devices import resolve_device
from foveate.foveations.parsing import get_foveation_classes


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "2")


def test_each_process_uses_its_local_gpu(four_gpus):
    assert [resolve_device(name).index for name in ("auto", "cuda", "cuda:1")] == [2, 2, 1]
    with pytest.raises(FoveateError, match="cpu, cuda:0, cuda:1, cuda:2, cuda:3"):
        resolve_device("cuda:4")


def test_mps_is_used_only_if_available(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert resolve_device("mps").type == "mps"
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(FoveateError, match="no device 'mps'"):
        resolve_device("mps")


class DeviceOperatorRecorder(TorchDispatchMode):
    """Records the operators that run on anything but the result of `.cpu()`."""

    def __init__(self):
        super().__init__()
        self.operators, self.float64_operators = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        inputs, outputs = (
            [t for t in tree_leaves(tree) if torch.is_tensor(t)] for tree in (args, result)
        )
        if inputs and all(hasattr(tensor, "on_host") for tensor in inputs):
            for tensor in outputs:
                tensor.on_host = True
        elif inputs:
            self.operators.add(func.name())
            self.float64_operators |= {
                func.name() for tensor in outputs if tensor.dtype == torch.float64
            }
        return result


def find_unsupported_on_mps(operators):
    """Return the `operators` that have a CPU kernel and no MPS kernel in torch's table."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {
        entry.partition("(")[0]: entry for entry in table.read_text().split("\n- func: ")[1:]
    }

    def is_unsupported(name):
        delegate = re.search(r"structured_delegate: (\S+)", entry := entries.get(name, ""))
        entry = entries[delegate[1]] if delegate else entry
        kernels = set(re.findall(r"\w+", " ".join(re.findall(r"\n    ([\w, ]+):", entry))))
        return "CPU" in kernels and not any(re.match("MPS|Composite", kernel) for kernel in kernels)

    return {name for name in operators if is_unsupported(name.removeprefix("aten::"))}


def test_audit_uses_only_operators_that_mps_supports(
    boxed_directory, classifier, tmp_path, monkeypatch
):
    def copy_to_host(tensor):
        (copy := tensor.clone()).on_host = True
        return copy

    monkeypatch.setattr(torch.Tensor, "cpu", copy_to_host)
    foveated = [
        foveate.Foveated(classifier, foveation_class())
        for foveation_class in get_foveation_classes().values()
        if foveation_class.__module__.startswith("foveate")
    ]
    images = foveate.Dataset.open(boxed_directory).first_images(2).images
    images.pixels.requires_grad_()
    with DeviceOperatorRecorder() as recorder:
        foveate.audit(
            boxed_directory,
            classifier,
            foveations="none",
            eps=0.03,
            limit=2,
            effort="quick",
            out=tmp_path / "out",
        )
        for model in foveated:
            torch.autograd.grad(model(images).sum(), images.pixels)
    # A control for the table parser: MKL-DNN operators will never have an MPS kernel.
    control = {"aten::relu", "aten::add.Tensor", "aten::to_mkldnn"}
    assert find_unsupported_on_mps(control) == {"aten::to_mkldnn"}
    assert (recorder.float64_operators, find_unsupported_on_mps(recorder.operators)) == (
        set(),
        set(),
    )
