"""`load_model` with each kind of model name."""

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn
from toys import create_small_cnn, generate_tinted_images

import foveate
from foveate import FoveateError


def normalize_images(images, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    return torchvision.transforms.functional.normalize(images, mean, std)


def test_timm_model_loads_local_fine_tuned_weights(tmp_path):
    network = timm.create_model("resnet10t", num_classes=7).eval()
    save_file(network.state_dict(), tmp_path / "w.safetensors")
    model = foveate.load_model("resnet10t.c3_in1k", weights=tmp_path / "w.safetensors")
    images, _ = generate_tinted_images(2, 0, model.framing.size)
    torch.testing.assert_close(model(images), network(normalize_images(images)))
    assert (model.framing.size, model.framing.interpolation) == ((176, 176), "bicubic")
    assert model.classes is None


def test_torchvision_googlenet_loads_local_weights(tmp_path):
    network = torchvision.models.googlenet(init_weights=False, transform_input=True).eval()
    torch.save({"state_dict": nn.DataParallel(network).state_dict()}, tmp_path / "w.pt")
    model = foveate.load_model("torchvision:googlenet", weights=tmp_path / "w.pt")
    images, _ = generate_tinted_images(1, 0, (224, 224))
    torch.testing.assert_close(model(images), network(normalize_images(images)))
    assert (model.framing.crop, model.get_class_name(1)) == (0.875, "goldfish")


def test_hugging_face_model_loads_from_directory(tmp_path):
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    network = ViTForImageClassification(
        ViTConfig(image_size=32, patch_size=8, id2label={0: "cat", 1: "dog"}, **sizes)
    ).eval()
    network.save_pretrained(tmp_path)
    ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    model, (images, _) = foveate.load_model(tmp_path), generate_tinted_images(2, 0, (32, 32))
    torch.testing.assert_close(model(images), network(normalize_images(images, 0.5, 0.5)).logits)
    assert (model.framing.squash, model.get_class_name(1)) == (True, "dog")
    assert foveate.Foveated(model, foveate.SaliencyCrop())(images).shape == (2, 2)


def test_factory_requires_preprocessing():
    with pytest.raises(FoveateError, match="`input_size=PX`"):
        foveate.load_model("toys:create_small_cnn")
    model = foveate.load_model("toys:create_small_cnn", input_size=16, normalize="0.5,0.25")
    images, _ = generate_tinted_images(2, 0)
    torch.testing.assert_close(model(images), model.network((images - 0.5) / 0.25))


def test_textured_network_has_the_name_that_earlier_runs_stored():
    model = foveate.load_model(foveate.with_texture(create_small_cnn(), "2"), input_size=16)
    assert model.describe_settings()["name"] == "Textured"


def test_pickled_code_is_never_executed(tmp_path):
    class TouchOnUnpickle:
        def __reduce__(self):
            return (tmp_path / "marker").touch, ()

    torch.save({"weight": TouchOnUnpickle()}, tmp_path / "w.pt")
    with pytest.raises(FoveateError, match="pickled code"):
        foveate.load_model(
            "toys:create_small_cnn", weights=tmp_path / "w.pt", input_size=16, normalize="none"
        )
    assert not (tmp_path / "marker").exists()
