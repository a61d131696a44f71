"""Reading `torch.save` files without `torch.load`, compared with the saved objects."""

import argparse
import collections
import copyreg
import dataclasses
import enum
import io
import pickle
import struct
import sys
import tarfile
import zipfile

import dill
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel
from toys import create_small_cnn

import foveate
from foveate import FoveateError
from foveate.models.serialization.state_dicts import read_state_dicts

for_each_format = pytest.mark.parametrize("use_zip", [True, False])
Point = collections.namedtuple("Point", "x y")


class Mode(enum.Enum):
    TRAIN = 1


@dataclasses.dataclass(slots=True)
class Config:
    class Nested:
        pass

    rate: float = 0.1


class History(list):
    pass


class TensorSubclass(torch.Tensor):
    pass


def create_tensors():
    base = torch.arange(24.0).view(4, 6)
    complex_values = torch.complex(base, base + 1)
    dtypes = (torch.half, torch.bfloat16, torch.double, torch.int8, torch.long, torch.bool)
    return {str(dtype): base.to(dtype) for dtype in dtypes} | {
        "base": base,
        "transposed": base.T,
        "strided": base[1:, ::2],
        "expanded": base[2].expand(3, 6),
        "scalar": base[3, 1],
        "empty": torch.empty(0, 3),
        "conjugate": complex_values.conj(),
        "negative": complex_values.conj().imag.clone()._neg_view(),
        "channels_last": base.view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        "parameter": nn.Parameter(base + 1),
        "subclass": (base + 2).as_subclass(TensorSubclass),
        "sparse": base.to_sparse(),
    }


def create_metadata():
    cycle = []
    cycle.append(cycle)
    return [
        collections.deque([0.5, torch.ones(2)], maxlen=5),
        collections.defaultdict(list, a=[1]),
        collections.Counter("aab"),
        argparse.Namespace(rate=0.1, device=torch.device("cuda:1"), dtype=torch.half),
        (np.float32(1), np.arange(3), np.array([{}, None]), np.random.default_rng(0)),
        (Mode.TRAIN, {Mode.TRAIN: 1}, Config(), Config.Nested(), Point(1, 2), History([1])),
        ({1}, frozenset({2}), b"\xff", bytearray(b"a"), 1j, range(3), 2**80, cycle),
        (create_small_cnn(), torch.relu),
        torch.empty(2, device="meta"),
    ]


def assert_same_tensors(actual, expected):
    assert list(actual) == list(expected)
    for key, tensor in expected.items():
        assert actual[key].dtype == tensor.dtype, key
        assert actual[key].to_dense().tolist() == tensor.to_dense().tolist(), key


def load_classifier(path, factory="toys:create_small_cnn"):
    return foveate.load_model(factory, weights=path, input_size=16, normalize="none")


@for_each_format
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("pickler", [pickle, dill])
def test_tensors_are_read_with_arbitrary_metadata(pickler, protocol, use_zip, tmp_path):
    tensors, path = create_tensors(), tmp_path / "w.pt"
    saved = {"metadata": create_metadata(), "model": collections.OrderedDict(tensors)}
    torch.save(saved, path, pickler, protocol, _use_new_zipfile_serialization=use_zip)
    actual = read_state_dicts(path)["model"]
    assert_same_tensors(actual, tensors)
    assert actual["base"].data_ptr() == actual["transposed"].data_ptr()


@for_each_format
def test_cuda_storages_are_read_onto_the_cpu(use_zip, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    tensors = create_tensors()
    torch.save(tensors, tmp_path / "w.pt", _use_new_zipfile_serialization=use_zip)
    assert b"cuda:3" in (tmp_path / "w.pt").read_bytes()
    assert_same_tensors(read_state_dicts(tmp_path / "w.pt")[""], tensors)


@pytest.mark.filterwarnings("ignore")
def test_quantized_tensors_newer_dtypes_and_extra_state_are_read(tmp_path):
    values = torch.arange(6.0).view(2, 3)
    scales, zero_points = torch.tensor([0.5, 0.25]), torch.tensor([1, 2])
    state = {
        "per_tensor": torch.quantize_per_tensor(values, 0.5, 3, torch.quint8),
        "per_channel": torch.quantize_per_channel(values, scales, zero_points, 0, torch.qint8),
        "float8": values.to(torch.float8_e4m3fn),
        "uint16": values.to(torch.uint16),
        "csr": values.to_sparse_csr(),
        "_extra_state": [torch.qint8, torch.Size([2]), {1}, b"\xff", 1j, collections.Counter("a")],
    }
    torch.save(state, tmp_path / "w.pt")
    actual = read_state_dicts(tmp_path / "w.pt")[""]
    assert actual.pop("_extra_state") == state.pop("_extra_state")
    torch.testing.assert_close(actual, state, rtol=0, atol=0)


def test_big_endian_file_is_read(tmp_path):
    values = torch.arange(5.0)
    torch.save({"weight": values}, original := io.BytesIO())
    swapped = {"byteorder": b"big", "0": values.numpy().astype(">f4").tobytes()}
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(tmp_path / "w.pt", "w") as target:
        for name in source.namelist():
            target.writestr(name, swapped.get(name.rpartition("/")[2]) or source.read(name))
    assert torch.equal(read_state_dicts(tmp_path / "w.pt")[""]["weight"], values)


class PickledCall:
    """Pickled as a call of `function`."""

    def __init__(self, function, *arguments, state=None):
        self.reduced = function, arguments, state

    def __reduce__(self):
        return self.reduced


def test_torch_0_1_tar_format_is_read(tmp_path):
    class TensorPickler(pickle.Pickler):
        def persistent_id(self, value):
            return "3" if value is Ellipsis else None

    parameter = PickledCall(nn.Parameter, state=(..., None, None, True, False))
    TensorPickler(root := io.BytesIO(), 2).dump(
        PickledCall(collections.OrderedDict, [["w", parameter]])
    )
    members = {
        "storages": [1, (1, "cpu", torch.FloatStorage), struct.pack("<q8f", 8, *range(8))],
        "tensors": [1, (3, 2, torch.FloatTensor), struct.pack("<6q", 2, 3, 2, 1, 3, 1)],
        "pickle": [root.getvalue()],
    }
    members["storages"].append([(2, 1, 1, 7)])  # a view of storage 1 from its second element
    with tarfile.open(tmp_path / "w.pth", "w") as archive:
        for name, parts in members.items():
            content = b"".join(p if isinstance(p, bytes) else pickle.dumps(p, 2) for p in parts)
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    assert read_state_dicts(tmp_path / "w.pth")[""]["w"].tolist() == [[2, 5], [3, 6], [4, 7]]


@for_each_format
@pytest.mark.parametrize("protocol", [2, 5])
def test_no_global_is_imported_or_called(protocol, use_zip, tmp_path, monkeypatch):
    marker = tmp_path / "marker"
    (tmp_path / "import_marker.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass C: pass")
    monkeypatch.syspath_prepend(tmp_path)
    calls = [
        __import__("import_marker").C(),
        PickledCall(open, str(marker), "w"),
        PickledCall(exec, f"open({str(marker)!r}, 'w').close()"),
        PickledCall(copyreg._reconstructor, io.FileIO, io.FileIO, str(marker)),
        PickledCall(torch.save, 1, str(marker)),
        PickledCall(
            torch.storage._load_from_bytes, pickle.dumps(PickledCall(open, str(marker), "w"))
        ),
    ]
    saved = {"weight": torch.ones(2), "calls": calls}
    torch.save(saved, tmp_path / "w.pt", pickle, protocol, _use_new_zipfile_serialization=use_zip)
    marker.unlink()
    del sys.modules["import_marker"]
    assert read_state_dicts(tmp_path / "w.pt")[""]["weight"].tolist() == [1, 1]
    assert not marker.exists()
    assert "import_marker" not in sys.modules


@for_each_format
def test_out_of_bounds_view_is_rejected(use_zip, tmp_path):
    function, (storage, _, _, *rest) = torch.ones(4).__reduce_ex__(2)
    saved = {"weight": PickledCall(function, storage, 0, (5,), *rest)}
    torch.save(saved, tmp_path / "w.pt", _use_new_zipfile_serialization=use_zip)
    with pytest.raises(FoveateError, match="corrupt"):
        read_state_dicts(tmp_path / "w.pt")


def test_torchscript_archive_is_rejected(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "w.pt")
    with zipfile.ZipFile(tmp_path / "w.pt", "a") as archive:
        archive.writestr("w/constants.pkl", pickle.dumps(()))
    with pytest.raises(FoveateError, match="such as TorchScript"):
        read_state_dicts(tmp_path / "w.pt")


def create_averaged_cnn():
    return AveragedModel(create_small_cnn())


@pytest.mark.parametrize(
    "factory", ["toys:create_small_cnn", "test_torch_formats:create_averaged_cnn"]
)
@pytest.mark.parametrize("layout", ["plain", "averaged", "parallel averaged", "pruned", "deque"])
def test_counters_and_pruning_masks_are_resolved(layout, factory, trained_problem, tmp_path):
    network, images = create_small_cnn().eval(), trained_problem[1]
    network.load_state_dict(trained_problem[0].state_dict())
    if layout == "pruned":
        prune.l1_unstructured(network[0], "weight", 0.5)
    elif "averaged" in layout:
        network = AveragedModel(network)
    state = (nn.DataParallel(network) if "parallel" in layout else network).state_dict()
    torch.save(
        {"best": collections.deque([state]) if layout == "deque" else state}, tmp_path / "w.pt"
    )
    torch.testing.assert_close(load_classifier(tmp_path / "w.pt", factory)(images), network(images))
