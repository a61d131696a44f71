"""Library loaders: preprocessing and classes, compared with each library's own."""

import json

import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.transforms.functional import to_tensor
from toys import COLOURS, WrappedModel, create_small_cnn, generate_tinted_images

import foveate
from foveate import Batch, CenterCrop, Foveated, FoveateError
from foveate.data.dataset import BUNDLED_PHOTOS
from foveate.data.images import to_pillow
from foveate.data.labels.classes import Classes
from foveate.models.loaders.hugging_face import measure_preprocessing

SQUARE, SHORTEST_EDGE = {"height": 64, "width": 64}, {"shortest_edge": 64}
PROCESSORS = {
    "BGR": lambda: hf.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size=SQUARE),
    "normalised twice": lambda: hf.EfficientNetImageProcessor(size=SQUARE, resample=0),
    "offset": lambda: hf.EfficientNetImageProcessor(
        size=SQUARE, rescale_offset=True, rescale_factor=1 / 127.5, include_top=False
    ),
    "enlarged first": lambda: hf.LevitImageProcessor(
        size={"shortest_edge": 56}, crop_size={"height": 56, "width": 56}
    ),
    "cropped first": lambda: hf.PerceiverImageProcessor(
        size=SQUARE, crop_size={"height": 80, "width": 80}
    ),
    "not rescaled": lambda: hf.ViTImageProcessor(size=SQUARE, do_rescale=False, do_normalize=False),
    "custom rescale factor": lambda: hf.ViTImageProcessor(size=SQUARE, rescale_factor=0.01),
    "squashed and cropped": lambda: hf.DeiTImageProcessor(
        size={"height": 72, "width": 72}, crop_size=SQUARE
    ),
    "crop_pct": lambda: hf.ConvNextImageProcessor(size=SHORTEST_EDGE, crop_pct=0.8),
    "non-square": lambda: hf.ViTImageProcessor(size={"height": 48, "width": 80}),
}


def create_tiny_vit(**settings):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    config = hf.ViTConfig(image_size=32, patch_size=8, num_hidden_layers=1, **sizes, **settings)
    return hf.ViTForImageClassification(config).eval()


def capture_network_input(model, photo):
    """Return the tensor that `model.network` receives for `photo`."""
    inputs = []
    model.classes = None
    model.network = WrappedModel(nn.Flatten(), lambda pixels: inputs.append(pixels) or pixels)
    Foveated(model, CenterCrop())(Batch.of([photo]))
    return inputs[0][0]


def load_cat_photo(width, height):
    """Return the photo as a Pillow image and as a (3, H, W) tensor."""
    with Image.open(BUNDLED_PHOTOS / "cat.jpg") as photo:
        resized = photo.resize((width, height))
    return resized, to_tensor(resized)


@pytest.mark.parametrize("kind", PROCESSORS)
@pytest.mark.parametrize("size", [(320, 160), (160, 218)])
def test_hugging_face_preprocessing_matches_processor(kind, size, tmp_path):
    size = (160, 220) if kind == "cropped first" else size  # avoids a half-pixel offset
    create_tiny_vit().save_pretrained(tmp_path)
    (processor := PROCESSORS[kind]()).save_pretrained(tmp_path)
    model, (image, pixels) = foveate.load_model(tmp_path), load_cat_photo(*size)
    expected = processor(image, return_tensors="pt")["pixel_values"][0].float()
    error = (capture_network_input(model, pixels) - expected).abs().mean() / expected.std()
    assert error < 0.02
    assert model.framing.interpolation == Image.Resampling(processor.resample).name.lower()


@pytest.mark.parametrize(
    ("resized", "side"), [(256, 224), (232, 224), (288, 256), (384, 384), (633, 600)]
)
def test_crop_ratio_is_measured_exactly(resized, side):
    processor = hf.BitImageProcessor(size={"shortest_edge": resized}, crop_size=side)
    measured = measure_preprocessing(
        lambda image: processor(image, return_tensors="pt").pixel_values[0], 3
    )
    assert measured.framing == foveate.Framing(
        (side, side), side / resized, False, "bicubic", rounds_down=True
    )
    assert (*measured.mean, *measured.std) == pytest.approx(
        (*processor.image_mean, *processor.image_std)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"do_resize": False},
        {"size": SHORTEST_EDGE},
        {"size": SQUARE, "do_center_crop": True, "crop_size": 96},
    ],
)
def test_unsupported_preprocessing_is_rejected(settings, tmp_path):
    create_tiny_vit().save_pretrained(tmp_path)
    hf.BitImageProcessor(**{"do_center_crop": False} | settings).save_pretrained(tmp_path)
    with pytest.raises(FoveateError, match="Cannot match the preprocessing"):
        foveate.load_model(tmp_path)
    assert foveate.load_model(tmp_path, input_size=32, normalize="none").framing.size == (32, 32)


def test_hugging_face_model_loads_original_and_fine_tuned_weights(tmp_path):
    create_tiny_vit(id2label={0: "cat", 1: "dog"}).save_pretrained(tmp_path / "base")
    processor = hf.ViTImageProcessor(size={"height": 32, "width": 32}, do_normalize=False)
    processor.save_pretrained(tmp_path / "base")
    fine_tuned, (images, _) = create_tiny_vit(num_labels=5), generate_tinted_images(2, 0, (32, 32))
    fine_tuned.save_pretrained(tmp_path / "tuned")
    state = {f"model.{key}": value for key, value in fine_tuned.state_dict().items()}
    torch.save({"state_dict": state}, tmp_path / "last.ckpt")
    for file in ("tuned/model.safetensors", "last.ckpt"):
        model = foveate.load_model(tmp_path / "base", weights=tmp_path / file)
        torch.testing.assert_close(model(images), fine_tuned(images).logits)
        assert model.classes is None
    base = foveate.load_model(tmp_path / "base", weights=tmp_path / "base/model.safetensors")
    assert base.get_class_name(1) == "dog"
    torch.save(
        fine_tuned.vit.state_dict() | {"classifier.bias": torch.ones(2)}, tmp_path / "backbone.pt"
    )
    with pytest.raises(FoveateError, match="do not match"):
        foveate.load_model(tmp_path / "base", weights=tmp_path / "backbone.pt")


def test_1001_classes_resolve_wordnet_ids(tmp_path):
    names = ["background", *map(Classes.from_imagenet().get_name, range(1000))]
    create_tiny_vit(id2label=dict(enumerate(names))).save_pretrained(tmp_path)
    hf.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    assert foveate.load_model(tmp_path).classes.get_index("n01443537") == 2
    assert Classes.from_labels(["n01440764", "n01443537"], 1001).get_index("n01443537") == 2


def save_timm_model(directory, name="resnet10t", classes=3, overrides=(), **config):
    network = timm.create_model(name, num_classes=classes).eval()
    network.pretrained_cfg |= dict(overrides)
    timm.models._hub.save_for_hf(network, str(directory), config, safe_serialization=True)
    return network


@pytest.mark.parametrize("input_size", [(64, 64), (48, 80)])
@pytest.mark.parametrize("crop_pct", [0.9, 1.0, 1.15])
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_timm_preprocessing_matches_for_any_crop_pct(mode, crop_pct, input_size, tmp_path):
    overrides = {"crop_mode": mode, "crop_pct": crop_pct, "input_size": (3, *input_size)}
    network = save_timm_model(tmp_path, "test_resnet", overrides=overrides)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    model = foveate.load_model(tmp_path)
    assert torch.equal(model.network.fc.weight, network.fc.weight)
    for size in [(300, 200), (201, 300), (240, 240), (250, 237), (40, 31)]:
        image, pixels = load_cat_photo(*size)
        errors = (capture_network_input(model, pixels) - transform(image)).abs() * model.std * 255
        assert errors.mean() < 0.5, size
        assert errors.max() < 8, size


def test_input_size_applies_to_deprecated_timm_name(tmp_path):
    aliases = timm.models.get_deprecated_models()
    alias = "vit_small_patch32_224_in21k"
    network = timm.create_model(aliases[alias], num_classes=3, img_size=64).eval()
    save_file(network.state_dict(), tmp_path / "w.safetensors")
    model = foveate.load_model(alias, weights=tmp_path / "w.safetensors", input_size=64)
    images = generate_tinted_images(1, 0, (64, 64))[0]
    torch.testing.assert_close(model(images), network(images * 2 - 1))


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_model_directory_loads_legacy_weights(library, tmp_path):
    if library == "timm":
        save_timm_model(tmp_path, "test_resnet")
    else:
        create_tiny_vit(id2label={0: "cat", 1: "dog"}).save_pretrained(tmp_path)
        hf.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    images = generate_tinted_images(2, 0, (32, 32))[0]
    expected = foveate.load_model(tmp_path)
    expected_scores = expected(images)
    state = load_file(tmp_path / "model.safetensors")
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (tmp_path / "model.safetensors").unlink()
    actual = foveate.load_model(tmp_path)
    torch.testing.assert_close(actual(images), expected_scores)
    assert actual.get_class_name(1) == expected.get_class_name(1)


@pytest.mark.parametrize("count", [3, 1000])
def test_timm_label_names_override_imagenet_names(count, tmp_path):
    save_timm_model(
        tmp_path, classes=count, label_names=[f"bird {index}" for index in range(count)]
    )
    assert foveate.load_model(tmp_path).get_class_name(2) == "bird 2"


@pytest.mark.parametrize(
    "name", ["vit_small_patch16_224.dino", "vit_xsmall_patch16_clip_224.tinyclip_yfcc15m"]
)
def test_feature_extractor_is_rejected(name, tmp_path):
    classes = timm.get_pretrained_cfg(name).num_classes
    save_timm_model(tmp_path, name, classes)
    for source, weights in ((tmp_path, None), (name, tmp_path / "model.safetensors")):
        with pytest.raises(FoveateError, match=r"no classifier|must include a classifier"):
            foveate.load_model(source, weights=weights)
    save_file(timm.create_model(name, num_classes=6).state_dict(), tmp_path / "tuned.safetensors")
    model = foveate.load_model(name, weights=tmp_path / "tuned.safetensors")
    assert model(torch.zeros(1, 3, 224, 224)).shape == (1, 6)


def test_input_size_applies_to_pretrained_transformer(tmp_path):
    save_timm_model(tmp_path, "test_vit")
    model = foveate.load_model(tmp_path, input_size=32)
    assert model(generate_tinted_images(2, 0, (32, 32))[0]).shape == (2, 3)


def test_model_that_fails_on_batch_size_one_is_supported(trained_problem, tmp_path):
    network, images, labels = trained_problem
    squeezing_model = nn.Sequential(
        WrappedModel(network[:7], after=torch.squeeze), network[8], nn.LogSoftmax(1)
    )
    with pytest.raises(IndexError):
        squeezing_model(images[:1])
    settings = {"foveations": "none", "eps": 0.04, "effort": "quick", "batch_size": 1}
    actual, expected = (
        foveate.audit((images[:5], labels[:5]), model, out=tmp_path / name, **settings).results
        for name, model in {"squeezing": squeezing_model, "plain": network}.items()
    )
    assert actual.accuracy.tolist() == expected.accuracy.tolist()
    assert foveate.predict(images[:1], squeezing_model)[0].top[0].index == labels[0]


@pytest.mark.parametrize("command", [foveate.predict, foveate.show])
@pytest.mark.parametrize("is_library_model", [False, True])
def test_predict_and_show_validate_model_and_classes(
    command, is_library_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    to_pillow(generate_tinted_images(1, 0)[0][0]).save("a.png")
    model = foveate.load_model(create_small_cnn(), input_size=16, classes=["class", *COLOURS])
    model.is_library_model = is_library_model
    with pytest.raises(FoveateError, match="4 outputs and 5 class names"):
        command("a.png", model)
    model.classes, model.network = None, nn.Sequential(nn.Flatten(), nn.Linear(5, 4))
    with pytest.raises(FoveateError, match="cannot take images of shape"):
        command("a.png", model)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.txt", "zero\none\ntwo\n\n"),
        ("c.txt", "0 zero\n1 one\n2 two"),
        ("c.csv", "2,two\n0,zero\n1,one"),
        ("c.txt", "1\tzero\n2\tone\n3\ttwo"),
        ("c.txt", "{0: 'zero, nought',\n 1: 'one',\n 2: \"two\"}"),
        ("c.json", json.dumps(["zero", "one", "two"])),
        ("c.json", json.dumps({"1": "one", "0": "zero", "2": "two"})),
        ("c.json", json.dumps({"two": 2, "one": 1, "zero": 0})),
        ("c.json", json.dumps({"id2label": {"0": "zero", "1": "one", "2": "two"}})),
        (
            "c.json",
            json.dumps(
                {i: [f"n0000000{i}", name] for i, name in enumerate(["zero", "one", "two"])}
            ),
        ),
    ],
)
def test_class_file_formats_are_parsed(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    classes = foveate.load_model(create_small_cnn(), input_size=16, classes=tmp_path / name).classes
    assert list(map(classes.get_name, range(3))) == ["zero", "one", "two"]
    assert (classes.get_index("two"), classes.get_index("1")) == (2, 0 if text[0] == "1" else 1)


@pytest.mark.parametrize("text", ["{", "3", '{"0": "a", "5": "b"}', '[{"a": 1}, {"b": 2}]', "[]"])
def test_invalid_json_class_file_is_rejected(text, tmp_path):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(FoveateError, match=r"c\.json must"):
        foveate.load_model(create_small_cnn(), input_size=16, classes=tmp_path / "c.json")


def test_leading_number_in_class_name_is_preserved(tmp_path):
    (tmp_path / "c.txt").write_text("1 euro\n2 euro")
    classes = foveate.load_model(
        create_small_cnn(), input_size=16, classes=tmp_path / "c.txt"
    ).classes
    assert classes.descriptions == ("1 euro", "2 euro")
