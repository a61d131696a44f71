"""The model of a run, as loaded and as validated, and the defended models built from it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from foveate.core.devices import get_device
from foveate.core.errors import require
from foveate.data.batch import Batch
from foveate.data.dataset import Dataset
from foveate.data.labels.classes import Classes
from foveate.execution.runner import Runner
from foveate.foveations import CenterCrop, Foveated, Foveation, Framing
from foveate.models.classifier import Classifier
from foveate.models.loaders.factories import import_function
from foveate.models.loading import load_model
from foveate.modules.adapters import Model, convert_to_module
from foveate.modules.copying import copy_model

ModelSpec = str | Path | Model  # a name or path for `load_model`, or the model itself
InputSize = int | tuple[int, int] | None


@dataclass(frozen=True)
class LoadedModel:
    """A model that is loaded, and not yet validated."""

    classifier: Classifier  # the undefended network with its preprocessing
    foveated: Foveated | None = None  # the user's model, if it is a `Foveated`
    is_precropped: bool = False  # the images are cropped as they are read, so it must not crop

    @property
    def foveation(self) -> Foveation:
        """The model's own foveation, which is `CenterCrop` for an undefended model."""
        return CenterCrop() if self.foveated is None else self.foveated.foveation

    def with_foveation(self, foveation: Foveation) -> Foveated:
        """Return the model behind `foveation`.

        A user's `Foveated` keeps its class and framing, unless `CenterCrop` replaces its foveation.
        """
        if self.foveated is None or foveation == CenterCrop() != self.foveation:
            return Foveated(self.classifier, foveation, self._get_framing(self.classifier))
        model = self.foveated.around(self.foveated.model)
        model.foveation = foveation
        return model

    def with_class_subset(self, class_indices: list[int]) -> "LoadedModel":
        """Return a copy that outputs only the logits of `class_indices`."""
        classifier = copy.copy(self.classifier)
        classifier.class_subset = class_indices
        foveated = self.foveated and _apply_class_subset(self.foveated, classifier)
        return replace(self, classifier=classifier, foveated=foveated)

    def _get_framing(self, model: nn.Module) -> Framing:
        framing = model.framing if isinstance(model, Classifier) else self.classifier.framing
        return replace(framing, crop=1) if self.is_precropped else framing


@dataclass(frozen=True, kw_only=True)
class ModelUnderTest(LoadedModel):
    """A model that `prepare_run` has validated against the data of a run."""

    runner: Runner  # of the undefended model
    classes: Classes
    fingerprint: Mapping[str, Any]  # for `run.json`: the name, weights, preprocessing and classes
    probe_images: Batch  # the images on which each new `Runner` validates its model
    requested_batch_size: int | None

    def create_runner(self, foveation: Foveation) -> Runner:
        """Return a runner of the model behind `foveation`. Each call validates, so keep it."""
        if foveation == CenterCrop():
            return self.runner
        return self._wrap_in_runner(self.with_foveation(foveation))

    def create_defence_runner(self, defence: str | Model) -> Runner:
        """Return a runner of a complete defended model, by default with this model's framing.

        A string is a `module:function` that builds the defence from a copy of this model.
        """
        if isinstance(defence, str):
            model_copy = copy_model(self.classifier if self.foveated is None else self.foveated)
            result = import_function(defence)(model_copy)
            require(callable(result), f"{defence} must return a model, got {result!r:.80}.")
            defence = convert_to_module(result).to(get_device(self.classifier))
        model = convert_to_module(defence)
        if not isinstance(model, Foveated):
            model = Foveated(model, CenterCrop(), self._get_framing(model))
        return self._wrap_in_runner(_apply_class_subset(model, self.classifier))

    def _wrap_in_runner(self, model: Foveated) -> Runner:
        """Share the optimised copies of `self.runner`, if `model` has the same network."""
        runner = Runner(model, self.probe_images, batch_size=self.requested_batch_size)
        return self.runner.beside(runner)


def resolve_model(
    model: ModelSpec, dataset: Dataset, input_size: InputSize = None, size: int | None = None
) -> LoadedModel:
    """Load `model`. A plain module's input size is `input_size`, else `size`, else the data's."""
    if isinstance(model, str | Path):
        model = load_model(model, input_size=input_size, device="auto", data=dataset)
    foveated = model if isinstance(model, Foveated) else None
    network = convert_to_module(model) if foveated is None else foveated.model
    if not isinstance(network, Classifier):
        default_size = foveated.framing.size if foveated and foveated.framing else size
        network = load_model(network, input_size=input_size or default_size, data=dataset)
    elif input_size:
        network = load_model(network, input_size=input_size)
    if foveated is not None and input_size:
        foveated = foveated.around(foveated.model)
        foveated.framing = replace(foveated.framing or network.framing, size=network.framing.size)
    return LoadedModel(network, foveated)


def _apply_class_subset(model: Foveated, classifier: Classifier) -> Foveated:
    if (subset := classifier.class_subset) is None:
        return model
    return model.around(Classifier(model.model, classifier.framing, class_subset=subset))
