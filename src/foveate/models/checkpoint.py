"""Training checkpoints: a safetensors file with the architecture and classes as metadata."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from torch import Tensor

from foveate.core.errors import FoveateError, require, spell_option
from foveate.models.architecture import Architecture
from foveate.models.classifier import Classifier

CHECKPOINT_FORMAT = 1
CHECKPOINT_FILENAME = "model.safetensors"
_MOMENTUM_PREFIX = "momentum/"


@dataclass(frozen=True)
class Checkpoint:
    architecture: Architecture
    classes: tuple[str, ...]
    history: list[dict[str, Any]]  # one row per finished epoch
    weights: dict[str, Tensor]
    momentum: dict[str, Tensor] = field(default_factory=dict)  # empty once training has finished

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Read a checkpoint file, or the latest checkpoint of a training run directory."""
        path = path / CHECKPOINT_FILENAME if path.is_dir() else path
        require(path.is_file(), f"The checkpoint {path} does not exist.")
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = json.loads((file.metadata() or {})["foveate"])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, KeyError) as error:
            raise FoveateError(
                f"{path} is corrupt or is not a checkpoint of foveate train. Pass a plain state "
                f"dict as {spell_option('--weights')}, with its network as "
                f"{spell_option('--model')}."
            ) from error
        require(
            metadata["format"] == CHECKPOINT_FORMAT,
            f"{path} has format {metadata['format']}; this release reads {CHECKPOINT_FORMAT}. "
            "Upgrade foveate.",
        )
        names = [name for name in tensors if name.startswith(_MOMENTUM_PREFIX)]
        momentum = {name.removeprefix(_MOMENTUM_PREFIX): tensors.pop(name) for name in names}
        architecture = Architecture(**metadata["architecture"])
        return cls(architecture, tuple(metadata["classes"]), metadata["history"], tensors, momentum)

    def to_bytes(self) -> bytes:
        metadata = {
            "format": CHECKPOINT_FORMAT,
            "architecture": asdict(self.architecture),
            "classes": self.classes,
            "history": self.history,
        }
        momentum = {_MOMENTUM_PREFIX + name: tensor for name, tensor in self.momentum.items()}
        tensors = {name: tensor.contiguous() for name, tensor in (self.weights | momentum).items()}
        return safetensors.torch.save(tensors, {"foveate": json.dumps(metadata)})

    def create_classifier(self) -> Classifier:
        """Return the trained classifier in eval mode, without its foveation."""
        classifier = self.architecture.create_classifier(self.classes)
        classifier.load_state_dict(self.weights)
        classifier.is_library_model = True
        return classifier.eval()
