"""Preparation of the user's model and data, shared by both certificates."""

from torch import Tensor, nn

from foveate.core.precision import use_default_autograd_mode
from foveate.data.base import Data
from foveate.data.batch import Batch
from foveate.evaluation.inputs import Labels, resolve_inputs
from foveate.execution.runner import Runner
from foveate.foveations import CenterCrop, Foveated
from foveate.models.classifier import Classifier
from foveate.modules.adapters import Model, convert_to_module


def wrap_with_center_crop(model: Model) -> nn.Module:
    """Add its default resize and crop to a model from `load_model`, so that it takes any size."""
    if isinstance(model, Classifier):
        return Foveated(model, CenterCrop())
    return convert_to_module(model)


def load_inputs(
    model: nn.Module, images: Data, labels: Labels
) -> tuple[Runner, Batch, Tensor | None]:
    """Validate `model`, which must be stateless, and load `images` onto its device."""
    with use_default_autograd_mode():
        runner, batch, labels = resolve_inputs(model, images, labels)
    return runner, batch.to(runner.device), labels
