"""Loading weights files in the layouts that training scripts save."""

import argparse
import collections
import hashlib
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from cli_helpers import run_cli
from safetensors.torch import save_file
from torch import nn
from torchvision.transforms.functional import normalize
from toys import WrappedModel, create_small_cnn, generate_tinted_images

import foveate
from foveate import FoveateError
from foveate.models.classifier import IMAGENET_MEAN, IMAGENET_STD

pytestmark = pytest.mark.usefixtures("module_short_protocol")


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def load_classifier(path, factory="toys:create_small_cnn"):
    return foveate.load_model(factory, weights=path, input_size=16, normalize="none")


def create_wrapped_cnn():
    return WrappedModel(create_small_cnn())


class AttributeDict(dict):
    pass


TRAINING_METADATA = {
    "args": argparse.Namespace(lr=0.1, out=Path("runs"), sizes=np.arange(3)),
    "best": np.float64(0.9),
    "epoch": np.int64(3),
    "counts": collections.defaultdict(list, a=[1]),
    "hyper_parameters": AttributeDict(lr=0.1),
    "optimizer": {"state": {0: {"momentum_buffer": torch.ones(8, 3, 3, 3)}}},
}
LAYOUTS = {
    "plain": lambda state: state,
    "tutorial": lambda state: {"model_state_dict": state, "loss": torch.tensor(0.1)},
    "any key": lambda state: {"net": add_prefix("module.", state), "acc": 91.0},
    "nested": lambda state: {"run": {"weights": [state, {"lr": 0.1}]}},
    "lightning": lambda state: {
        "state_dict": add_prefix("backbone.", state) | {"criterion.weight": torch.ones(4)}
    },
    "compiled within lightning": lambda state: {
        "state_dict": add_prefix("model._orig_mod.", state)
    },
    "compiled and parallel": lambda state: add_prefix("_orig_mod.module.", state),
    "two equal copies": lambda state: (
        add_prefix("model.", state) | add_prefix("attacker.model.", state)
    ),
    "no counters": lambda state: {k: v for k, v in state.items() if "tracked" not in k},
    "training metadata": lambda state: {"weights": state, **TRAINING_METADATA},
}


@pytest.mark.parametrize("use_zip", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_matching_dict_and_prefix_are_found(layout, use_zip, trained_problem, tmp_path):
    network, images, _ = trained_problem
    saved = LAYOUTS[layout](network.state_dict())
    torch.save(saved, tmp_path / "w.pt", _use_new_zipfile_serialization=use_zip)
    for factory in ("toys:create_small_cnn", "test_weights:create_wrapped_cnn"):
        torch.testing.assert_close(
            load_classifier(tmp_path / "w.pt", factory)(images), network(images)
        )


def test_location_selects_between_matching_state_dicts(trained_problem, tmp_path, caplog):
    network, images, _ = trained_problem
    other, path = create_small_cnn().eval(), tmp_path / "w.pt"
    torch.save({"teacher": network.state_dict(), "student": other.state_dict()}, path)
    with pytest.raises(FoveateError, match="several matching state dicts: teacher, student"):
        load_classifier(path)
    torch.testing.assert_close(load_classifier(f"{path}:student")(images), other(images))
    with pytest.raises(FoveateError, match="under 'missing'"):
        load_classifier(f"{path}:missing")
    torch.save({"model_ema": other.state_dict(), "model": network.state_dict()}, path)
    torch.testing.assert_close(load_classifier(path)(images), network(images))
    assert "w.pt:model_ema" in caplog.text


@pytest.mark.parametrize("extra", ["head.weight", "normalise.mean"])
def test_unused_layer_is_rejected_without_explicit_location(extra, trained_problem, tmp_path):
    network, images, _ = trained_problem
    value = torch.ones(2, 4) if extra == "head.weight" else torch.ones(3)
    torch.save(add_prefix("body.", network.state_dict()) | {extra: value}, tmp_path / "w.pt")
    with pytest.raises(FoveateError, match=f"also contains {extra}"):
        load_classifier(tmp_path / "w.pt")
    torch.testing.assert_close(
        load_classifier(f"{tmp_path / 'w.pt'}:body")(images), network(images)
    )


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda state: {k: v for k, v in state.items() if k[0] != "8"}, "missing 8.bias, 8.weight"),
        (lambda state: state | {"9.weight": torch.ones(2)}, "unexpected 9.weight"),
        (lambda state: state | {"8.bias": torch.ones(5)}, "size mismatch for 8.bias"),
        (lambda state: {"kernel": torch.ones(2)}, "the file has kernel"),
        (lambda state: create_small_cnn(), "no plain state dict"),
        (lambda state: {"epoch": 3}, "no plain state dict"),
    ],
)
def test_mismatched_weights_error_names_the_keys(modify, message, tmp_path):
    torch.save(modify(create_small_cnn().state_dict()), tmp_path / "w.pt")
    with pytest.raises(FoveateError, match=rf"w\.pt.*{message}"):
        load_classifier(tmp_path / "w.pt")


@pytest.mark.parametrize("use_zip", [True, False])
def test_pickled_function_is_not_called(use_zip, trained_problem, tmp_path):
    class WriteOnUnpickle:
        def __reduce__(self):
            return np.savetxt, (str(tmp_path / "marker"), [1])

    saved = {"model": trained_problem[0].state_dict(), "callback": WriteOnUnpickle()}
    torch.save(saved, tmp_path / "w.pt", _use_new_zipfile_serialization=use_zip)
    torch.testing.assert_close(
        load_classifier(tmp_path / "w.pt")(trained_problem[1]),
        trained_problem[0](trained_problem[1]),
    )
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("use_zip", [True, False])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.97])
def test_truncated_file_is_rejected(fraction, use_zip, tmp_path):
    torch.save(
        create_small_cnn().state_dict(), tmp_path / "w.pt", _use_new_zipfile_serialization=use_zip
    )
    content = (tmp_path / "w.pt").read_bytes()
    (tmp_path / "w.pt").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(FoveateError, match=r"w\.pt"):
        load_classifier(tmp_path / "w.pt")


def assert_same_logits(model, network, size=64, mean=IMAGENET_MEAN, std=IMAGENET_STD):
    images = generate_tinted_images(2, 0, (size, size))[0][:, : model.channels]
    with torch.no_grad():
        expected = network.eval()(normalize(images, mean, std))
        torch.testing.assert_close(model(images), expected, rtol=0, atol=1e-3 * expected.std())


@pytest.mark.parametrize("name", ["resnet18", "mnasnet0_5", "squeezenet1_1"])
def test_torchvision_model_loads_safetensors(name, tmp_path):
    network = torchvision.models.get_model(name, num_classes=7)
    save_file(network.state_dict(), tmp_path / "w.safetensors")
    model = foveate.load_model(f"torchvision:{name}", weights=tmp_path / "w.safetensors")
    assert_same_logits(model, network)
    assert model.classes is None


def create_with_overrides(constructor, overrides, **kwargs):
    return constructor(**kwargs | overrides)


@pytest.fixture
def small_transformers(monkeypatch):
    """Patch torchvision's transformers to have one narrow layer in each stage."""
    maxvit, vit = torchvision.models.maxvit, torchvision.models.vision_transformer
    narrow_maxvit = {"stem_channels": 8, "block_channels": [8] * 4, "block_layers": [1] * 4}
    narrow_vit = {"num_layers": 1, "num_heads": 1, "hidden_dim": 8, "mlp_dim": 8}
    for module, name, overrides in [
        (maxvit, "MaxVit", narrow_maxvit | {"head_dim": 8}),
        (vit, "VisionTransformer", narrow_vit),
    ]:
        original = getattr(module, name)
        monkeypatch.setattr(module, name, partial(create_with_overrides, original, overrides))


@pytest.mark.usefixtures("small_transformers")
@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize("name", ["maxvit_t", "vit_b_32"])
def test_input_size_applies_to_torchvision_transformers(name, pretrained, tmp_path, monkeypatch):
    options = {"input_size": (448, 448)} if name == "maxvit_t" else {"image_size": 448}
    network = torchvision.models.get_model(name, **options)
    nn.init.normal_([*network.modules()][-1].weight)
    state = network.state_dict()
    torch.save(state, path := tmp_path / "w.pt")
    if pretrained:
        if name == "vit_b_32":  # pretrained for 7 x 7 patches; a constant interpolates to itself
            state["encoder.pos_embedding"][:, 1:] = torch.arange(8.0) / 8
            state["encoder.pos_embedding"] = state["encoder.pos_embedding"][:, :50].clone()
        monkeypatch.setattr(
            torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: state
        )
    arguments = {"model": f"torchvision:{name}", "weights": None if pretrained else path}
    assert_same_logits(foveate.load_model(**arguments, input_size=448), network, 448)
    with pytest.raises(FoveateError, match=r"multiple of (224|32), got 100 x 100"):
        foveate.load_model(**arguments, input_size=100)


def test_legacy_densenet_keys_are_converted(tmp_path):
    network = torchvision.models.densenet121(num_classes=3)
    state = network.state_dict()
    pattern = re.compile(r"(denselayer\d+\.(norm|conv))(\d)")
    legacy_state = {pattern.sub(r"\1.\3", key): value for key, value in state.items()}
    assert legacy_state.keys() != state.keys()
    torch.save({k: v for k, v in legacy_state.items() if "tracked" not in k}, tmp_path / "w.pth")
    assert_same_logits(
        foveate.load_model("torchvision:densenet121", weights=tmp_path / "w.pth"), network
    )


@pytest.mark.parametrize("transform", [True, False])
def test_googlenet_transform_input_is_applied_and_recorded(transform, tmp_path):
    network = torchvision.models.googlenet(
        init_weights=False, transform_input=transform, aux_logits=transform
    )
    network.fc = nn.Linear(1024, 4)  # as tutorials do, which leaves the other heads at 1,000
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    torch.save(network.state_dict(), tmp_path / "w.pt")
    name = f"torchvision:googlenet:transform_input={transform}"
    model = foveate.load_model(name, weights=tmp_path / "w.pt")
    assert_same_logits(model, network)
    assert model.notes["transform_input"] == str(transform)


def test_torchvision_transforms_are_selected_by_name_or_file_hash(tmp_path, monkeypatch):
    path, name = tmp_path / "w.pt", "torchvision:mobilenet_v2"
    torch.save(torchvision.models.mobilenet_v2().state_dict(), path)
    assert foveate.load_model(name, weights=path).framing.crop == 224 / 232
    assert foveate.load_model(f"{name}.IMAGENET1K_V1", weights=path).framing.crop == 224 / 256
    url = f"mobilenet_v2-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth"
    version = torchvision.models.MobileNet_V2_Weights.IMAGENET1K_V1
    monkeypatch.setattr(version.value, "url", url)
    assert foveate.load_model(name, weights=path).notes["transforms"] == "IMAGENET1K_V1"
    with pytest.raises(FoveateError, match="IMAGENET1K_V1, IMAGENET1K_V2"):
        foveate.load_model(f"{name}.V3", weights=path)


def test_report_records_loader_notes(photo_directory, tmp_path):
    network = torchvision.models.shufflenet_v2_x0_5(num_classes=4)
    torch.save({"net": network.state_dict()}, tmp_path / "w.pt")
    model = foveate.load_model(
        "torchvision:shufflenet_v2_x0_5", weights=tmp_path / "w.pt", input_size=16
    )
    settings = {"foveations": "none", "eps": 0.5, "minimal": False, "effort": "quick"}
    foveate.audit(
        photo_directory, model, limit=1, allow_chance=True, out=tmp_path / "out", **settings
    )
    page = (tmp_path / "out/report.html").read_text()
    assert all(word in page for word in ("IMAGENET1K_V1", "w.pt:net", "blue, green, grey, red"))


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("deit_tiny_distilled_patch16_224.fb_in1k", 32, {"img_size": 32}),  # two heads
        ("vit_tiny_patch16_224.augreg_in21k", 48, {"img_size": 48, "in_chans": 1}),
        ("levit_128s.fb_dist_in1k", 224, {}),
        ("resnet10t.c3_in1k", 28, {"in_chans": 1}),
        ("resnet18.tv_in1k", 28, {"num_classes": 1000}),
    ],
)
def test_timm_model_adapts_to_fine_tuned_weights(name, size, options, tmp_path):
    network = timm.create_model(name, **{"num_classes": 5} | options)
    save_file(network.state_dict(), tmp_path / "w.safetensors")
    model = foveate.load_model(name, weights=tmp_path / "w.safetensors", input_size=size)
    mean, std = (np.array(network.pretrained_cfg[key]) for key in ("mean", "std"))
    assert model.channels == options.get("in_chans", 3)
    if model.channels == 1:
        mean, std = mean.mean(keepdims=True), std.mean(keepdims=True)
    assert_same_logits(model, network, size, mean.tolist(), std.tolist())
    assert (model.classes is None) == (network.num_classes == 5)


@pytest.mark.parametrize("name", ["x.pth", "runs/last.ckpt", "x.safetensors"])
def test_weights_file_as_model_suggests_weights_parameter(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(create_small_cnn().state_dict(), "x.safetensors")
    with pytest.raises(FoveateError, match=rf"{name} .*`weights`"):
        foveate.load_model(name)


def test_weights_file_as_model_suggests_cli_option(tmp_path):
    process = run_cli("predict", tmp_path, "--model", "x.pth")
    assert "Pass it as --weights" in process.stderr
