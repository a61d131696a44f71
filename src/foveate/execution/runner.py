"""`Runner`: the unmodified model for evaluation, and optimised copies of it for gradients."""

import math
from collections.abc import Callable, Collection, Hashable
from contextlib import nullcontext, suppress
from functools import cached_property, partial, reduce
from itertools import batched
from typing import Literal

import torch
from torch import Tensor, nn

from foveate.core.devices import get_device
from foveate.core.errors import require
from foveate.core.memory import retain_freed_memory
from foveate.core.precision import use_default_autograd_mode, use_full_float32
from foveate.data.arrays import convert_to_batch
from foveate.data.base import Data
from foveate.data.batch import Batch
from foveate.data.dataset import Dataset
from foveate.execution.batching import Executor, NonFinite
from foveate.execution.optimization import (
    Optimizations,
    OptimizedModel,
    is_bfloat16_beneficial,
    optimize_network,
)
from foveate.execution.randomness import Randomness
from foveate.execution.snapshot import Location
from foveate.execution.validation import has_user_code, is_close, validate_model
from foveate.gradients.backward import BackwardMode, BackwardSelector, Loss
from foveate.gradients.int8 import DequantizedMode, has_dynamic_quantization
from foveate.gradients.unblocking import run_unblocked
from foveate.modules.adapters import Function, Model, convert_to_module
from foveate.modules.copying import copy_model
from foveate.modules.pooled import Pooled, ensure_pooled

Route = Literal["exact", "tuned", "precise", "bpda"]  # see `Runner.model_for`


class Runner(Executor):
    """A validated model with its optimised copies. Pass it as an attack's model to reuse them.

    The model is never modified. Attacks rebuild the copies if it has changed.

    Args:
        model: A module, function or exported program from (N, C, H, W) images in [0, 1] to scores.
        images: Data in any supported form. The first two images validate the model.
        low_precision: Whether gradients may be computed in bfloat16.
        batch_size: Images per pass. By default it is estimated from the model and the device.
        live: Use the model's own weights instead of a copy, to follow them during training.

    Raises:
        FoveateError: If the model fails on `images`, keeps state or depends on its batch.
    """

    def __init__(
        self,
        model: Model,
        images: Data,
        *,
        low_precision: bool = True,
        batch_size: int | None = None,
        live: bool = False,
    ) -> None:
        retain_freed_memory()
        with use_default_autograd_mode():
            model = convert_to_module(model)
            if any(p.is_floating_point() and p.dtype != torch.float32 for p in model.parameters()):
                model = copy_model(model).float()
            pair = convert_to_batch(images, first=2)
            pair = pair or Dataset.open(images, first=2).first_images(2).images
            assert pair is not None
            device = get_device(model, pair.device)
            super().__init__(validate_model(model, pair.to(device)), device, live)
            pair, self.low_precision = self._properties.images, low_precision
            self._pooled = ensure_pooled(self.model)
            self._is_dynamic_int8 = has_dynamic_quantization(model)
            with self.run_eagerly(), torch.no_grad():
                with self.randomness.use_image_keys(pair):
                    self._view = self._pooled.views(pair.copied())[:1]
                if not batch_size:
                    max_views = self._estimate_batch_size(self._pooled.model, self._view)
                    batch_size = max(1, max_views // self.view_count)
            self.input_size: list[int] = self._view.sizes[0].tolist()
            self.input_pixels, self.batch_size = math.prod(self.input_size), batch_size
            self.pixels_per_image = self.input_pixels * self.view_count
            self._models: dict[Route, Pooled] = {"exact": self._create_exact_model()}
            self._networks: dict[tuple[bool, BackwardMode], OptimizedModel] = {}
            self._surrogates: dict[Hashable, Runner] = {}
            self._weight_versions, self._logits_call_count = self._get_weight_versions(), 0
            self._restore_buffers()

    @property
    def is_random(self) -> bool:
        return self.randomness is not Randomness.NONE

    @property
    def view_count(self) -> int:
        return self._pooled.view_count

    @property
    def optimizations(self) -> Optimizations:
        return self._get_network(self.low_precision, self.backward).optimizations

    @property
    def volatile(self) -> Collection[Location]:
        """The locations of the model's counters and logs, which do not affect its output."""
        return self._properties.state.volatile if self._properties.state else ()

    @cached_property
    def backward(self) -> BackwardMode:
        """How gradients are computed: by plain autograd, unblocked, with BPDA, or with both."""
        return self._create_backward_selector().select_mode()

    @cached_property
    def _bpda_backward(self) -> BackwardMode:
        return self._create_backward_selector().select_bpda_mode(self.backward)

    @cached_property
    def bare(self) -> "Runner | None":
        """A runner of the undefended model, or None if `Pooled.bare` gives none."""
        model = self._pooled.bare()
        return None if model is None else self.beside(self._create_child_runner(model))

    def get_surrogate(self, wrap: Callable[..., nn.Module], *settings: Hashable) -> "Runner":
        """Return a cached runner of `wrap(model, *settings)`, whose passes count as this one's."""
        if (key := (wrap, *settings)) not in self._surrogates:
            self._surrogates[key] = self._create_child_runner(wrap(self.model, *settings))
        return self._surrogates[key]

    def beside(self, other: "Runner") -> "Runner":
        """Share the optimised copies with `other` if it has the same network, and return it."""
        if other._pooled.model is self._pooled.model and other.input_size == self.input_size:
            other._networks, other._view = self._networks, self._view
        return other

    def model_for(self, route: Route) -> Pooled:
        """Return the whole model, with the version of its network that `route` names.

        Args:
            route: "exact" for the original weights, "tuned" for the fastest copy, "precise" for a
                copy without bfloat16, or "bpda" for a copy with BPDA.
        """
        if route not in self._models:
            needs_float32 = route == "precise" and self.optimizations.bfloat16
            low_precision = self.low_precision and not needs_float32
            network = self._get_network(low_precision, self._get_backward_mode(route))
            self._models[route] = self._pooled.around(network)
        return self._models[route]

    def differentiable(self) -> nn.Module:
        """Return a float32 copy for another library's attack, with the gradient of `backward`."""
        model, is_unblocked = self.model_for("precise"), BackwardMode.UNBLOCKED in self.backward
        return Function(partial(run_unblocked, model)) if is_unblocked else model

    def logits(self, images: Batch) -> Tensor:
        """Return the unmodified model's (N, classes) logits, computed in float32.

        Raises:
            FoveateError: If the model turns out to keep state.
        """
        self.pass_counts.update(forward=len(images))
        with self._properties.forbid_weight_changes():
            logits = self._compute_exact_logits(images)
        self._logits_call_count += 1
        if self._logits_call_count.bit_count() == 1:  # at powers of two, since it copies the state
            self._check_history(images, logits)
        return logits

    def estimate(self, images: Batch) -> Tensor:
        """Return the optimised copy's (N, classes) logits, to guide a search but not to score."""
        model = self.model_for("tuned")
        self.pass_counts.update(forward=len(images))
        with DequantizedMode() if self._is_dynamic_int8 else nullcontext():
            return self._compute_logits(model, images)

    def on_draws(
        self, run: Callable[[Batch], Tensor], images: Batch, seed: int, purpose: str, numbers: range
    ) -> Tensor:
        """Return (len(numbers), N, classes) logits, for several samples of the model's randomness.

        Args:
            run: `logits` or `estimate`.
            images: The N images.
            seed: The experiment's seed.
            purpose: A name that makes these samples independent of those for any other purpose.
            numbers: The indices of the samples.
        """
        samples = (images.seeded(seed, purpose, number) for number in numbers)
        groups = batched(samples, max(1, self.batch_size // max(1, len(images))))
        logits = torch.cat([run(reduce(Batch.concatenate, group)) for group in groups])
        return logits.view(len(numbers), len(images), self.class_count)

    def gradient(
        self,
        images: Batch,
        loss: Loss,
        *,
        route: Route = "tuned",
        each_vote: bool = False,
        softness: float | Tensor = 0,
        non_finite: NonFinite = "recompute",
    ) -> tuple[Tensor, Tensor]:
        """Compute the gradient of `loss` with respect to the pixels.

        Args:
            images: The N images.
            loss: A function from logits, and their indices in `images`, to one loss per image.
            route: Which version of the network to use; see `model_for`.
            each_vote: Sum the loss over a pooled model's views. The pooled loss saturates once the
                views disagree, and then has no gradient for those that are still correct.
            softness: The width of each rectifier's smoothed derivative, relative to the RMS of its
                input. 0 gives the exact derivative.
            non_finite: "recompute" runs the images with a NaN or infinite gradient again, with a
                backward pass that stays finite. To avoid that check's read from the device,
                "prevent" uses this slower pass for all images, and "keep" for none.

        Returns:
            The (N, classes) logits, and a gradient shaped like `images.pixels`.

        Raises:
            FoveateError: If no backward pass of the model runs.
        """
        model, backward = self.model_for(route), self._get_backward_mode(route)
        return self._compute_gradient(
            model, backward, images, loss, each_vote, softness, non_finite
        )

    def check_stateless(self, images: Batch) -> None:
        """Raise FoveateError if the queries so far have changed the model's output.

        State that a snapshot reaches is reset, and the logits of `images` compared. Other state,
        such as a file, is detected if the logits of the validation images have changed.
        """
        if self._properties.state:
            self.pass_counts.update(forward=len(images))
            self._check_history(images, self._compute_exact_logits(images))
        if not self.live and has_user_code(self.model):
            require(
                self._is_current(),
                "The model keeps state: its output for an image has changed since the first "
                "query. Freeze it, or make each call start from a copy.",
            )

    def refresh(self) -> None:
        """Validate the model again and discard its optimised copies, if it has been modified."""
        if self.graphs:  # they hold the addresses of weights, which may have been replaced
            self.graphs.clear()
        with use_default_autograd_mode():
            if self.live or (
                self._weight_versions == self._get_weight_versions() and self._is_current()
            ):
                return
        self.__dict__ = vars(self._create_child_runner(self.model, self.batch_size))

    def _create_child_runner(self, model: nn.Module, batch_size: int | None = None) -> "Runner":
        """Return a runner of `model` that shares this one's settings and pass counts."""
        images = self._properties.images
        runner = Runner(model, images, low_precision=self.low_precision, batch_size=batch_size)
        runner.pass_counts = self.pass_counts
        return runner

    def _compute_exact_logits(self, images: Batch) -> Tensor:
        with use_full_float32():
            return self._compute_logits(self._models["exact"], images, self._is_dynamic_int8)

    def _check_history(self, images: Batch, logits: Tensor) -> None:
        """Raise FoveateError unless the model's initial state gives the same `logits`."""
        if (state := self._properties.state) is None or self.live:
            return
        is_seeded = images.keys is not None or not self.is_random
        with self.run_eagerly():  # the mode in which the initial state was saved
            state.check_weights()
            if self._properties.is_repeatable and is_seeded and len(images):
                state.check_logits(partial(self._compute_exact_logits, images), logits)

    def _is_current(self) -> bool:
        if self._properties.is_repeatable:
            self.pass_counts.update(forward=len(self._properties.images))
        is_current = self._properties.is_current()
        self._restore_buffers()
        return is_current

    def _get_weight_versions(self) -> list[tuple[int, int]]:
        return [(id(p), p._version) for p in self.model.parameters() if not p.is_inference()]

    def _get_backward_mode(self, route: Route) -> BackwardMode:
        return self._bpda_backward if route == "bpda" else self.backward

    def _create_backward_selector(self) -> BackwardSelector:
        def compute_gradient(backward: BackwardMode, images: Batch, loss: Loss) -> Tensor:
            network = OptimizedModel(self._pooled.model, Optimizations(), backward)
            return self._compute_gradient(self._pooled.around(network), backward, images, loss)[1]

        images = self._properties.images[: 1 if self.view_count > 1 else 2]
        get_logits = self.logits if self._properties.is_repeatable else None
        return BackwardSelector(images, compute_gradient, get_logits)

    def _get_network(self, low_precision: bool, backward: BackwardMode) -> OptimizedModel:
        key, network = (low_precision, backward), self._pooled.model
        if key not in self._networks and self.live:
            bfloat16 = low_precision and is_bfloat16_beneficial(network, self.device)
            optimizations = Optimizations(channels_last=True, bfloat16=bfloat16)
            self._networks[key] = OptimizedModel(network, optimizations, backward)
        elif key not in self._networks:
            with use_default_autograd_mode(), self.run_eagerly():
                self._networks[key] = optimize_network(network, self._view, low_precision, backward)
        return self._networks[key]

    def _create_exact_model(self) -> Pooled:
        """Return the model with channels-last input, faster on a CPU, if its logits stay equal."""
        if self.device.type == "cpu" and not self.randomness.may_be_shared:
            network = OptimizedModel(self._pooled.model, Optimizations(channels_last=True))
            model = self._pooled.around(network)
            with suppress(RuntimeError, AssertionError), use_full_float32():
                logits = self._compute_logits(model, self._properties.images)
                if is_close(logits, self._properties.logits):
                    return model
        return self._pooled
