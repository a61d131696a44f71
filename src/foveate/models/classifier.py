"""`Classifier`: a network with its preprocessing and class names."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from foveate.core.devices import get_device
from foveate.data.batch import Batch
from foveate.data.dataset import Dataset
from foveate.data.images import DEFAULT_LONGEST_SIDE
from foveate.data.labels.classes import Classes
from foveate.foveations import Framing
from foveate.foveations.crops import preprocess_images
from foveate.foveations.texture.model import TexturedModel
from foveate.gradients.int8 import dequantize_weight
from foveate.modules.logits import BatchModule, compute_logits
from foveate.modules.modes import is_training

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Classifier(BatchModule):
    """Maps `(N, C, H, W)` floats in [0, 1] to logits. It normalises images but does not resize."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        framing: Framing,  # the resize and crop that the network expects
        mean: Sequence[float] = (0.0,),
        std: Sequence[float] = (1.0,),
        *,
        bgr: bool = False,
        classes: Classes | None = None,
        channels: int = 3,
        name: str = "",
        class_subset: Sequence[int] | None = None,  # indices of the only logits to return
        is_library_model: bool = False,  # not user code, so known to be stateless
        notes: Mapping[str, str] | None = None,  # the loader's choices, for the run's record
    ) -> None:
        super().__init__()
        self.network, self.framing, self.bgr = network, framing, bgr
        self.classes, self.channels = classes, channels
        self.name = name or _get_default_name(network)
        self.class_subset = None if class_subset is None else list(class_subset)
        self.is_library_model = is_library_model
        self.notes = dict(notes or {})
        for buffer_name, values in (("mean", mean), ("std", std)):
            buffer = torch.tensor(values, device=get_device(network)).float().view(-1, 1, 1)
            self.register_buffer(buffer_name, buffer, persistent=False)
        self.training = is_training(network)

    def forward(self, images: Batch | Tensor) -> Tensor:
        inputs = self.normalize_images(Batch.wrap(images))
        logits = compute_logits(self.network, inputs, self.output_cache)
        if self.classes:
            self.classes.check_count(logits.shape[1])
        return logits if self.class_subset is None else logits[:, self.class_subset]

    def normalize_images(self, images: Batch) -> Batch:
        """Return `images` in the range and channel order that the network takes."""
        normalized = torch.addcmul(-self.mean / self.std, images.pixels, 1 / self.std)
        return images.with_pixels(normalized.flip(1) if self.bgr else normalized)

    @property
    def reads_keys(self) -> bool:
        is_subclass = type(self) is not Classifier
        return is_subclass or (isinstance(self.network, BatchModule) and self.network.reads_keys)

    @property
    def longest_side(self) -> int:
        """The size in pixels to downscale photos to, so that a half-size crop is not upscaled."""
        return max(DEFAULT_LONGEST_SIDE, 2 * max(self.framing.size))

    def get_class_name(self, index: int) -> str:
        return self.classes.get_name(index) if self.classes else str(index)

    def describe_settings(self) -> dict[str, object]:
        """Return the name, weights digest and preprocessing to store in a run's record."""
        settings = vars(self.framing) | {"bgr": self.bgr}
        unset = [name for name in ("border", "rounds_down", "bgr") if not settings[name]]
        return {name: value for name, value in settings.items() if name not in unset} | {
            "name": self.name,
            "weights_sha256": hash_weights(self),
            "mean": [round(value, 6) for value in self.mean.flatten().tolist()],
            "std": [round(value, 6) for value in self.std.flatten().tolist()],
            "channels": self.channels,
            "restricted_to_classes": self.class_subset,
        }


def _get_default_name(network: nn.Module) -> str:
    # Run directories store this name, and a run resumes only if it is unchanged.
    class_name = "Textured" if type(network) is TexturedModel else type(network).__name__
    return getattr(getattr(network, "function", None), "__name__", class_name)


def find_classifier(model: nn.Module) -> Classifier | None:
    """Return the outermost `Classifier` in `model`, or None."""
    return next((module for module in model.modules() if isinstance(module, Classifier)), None)


def configure_preprocessing(
    dataset: Dataset, framing: Framing, channels: int, longest_side: int, size: int | None = None
) -> Dataset:
    """Return `dataset` without classes. With `size`, `framing` crops to that many pixels square."""
    prepare = None
    if size:
        prepare = partial(preprocess_images, framing=replace(framing, size=(size, size)))
    dataset = replace(dataset, classes=None, restriction=None)
    return replace(dataset, channels=channels, longest_side=longest_side, prepare=prepare)


def hash_weights(model: nn.Module) -> str:
    """Return the SHA-256 hex digest of the keys and tensors in `model.state_dict()`."""
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, Tensor):
            digest.update(name.encode())
            digest.update(get_tensor_bytes(tensor))
    return digest.hexdigest()


def get_tensor_bytes(tensor: Tensor) -> memoryview:
    """Return the bytes of `tensor`'s values, whatever its device, layout or packing."""
    values = dequantize_weight(tensor).detach().to_dense().cpu().contiguous()
    return values.flatten().view(torch.uint8).numpy().data
