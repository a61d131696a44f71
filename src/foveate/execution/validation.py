"""Model validation: measures randomness, and rejects stateful and batch-dependent models."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from foveate.core import rng
from foveate.core.errors import FoveateError, spell_option, summarize_error
from foveate.core.precision import use_full_float32
from foveate.data.batch import Batch
from foveate.execution.randomness import KeyedNoise, Randomness
from foveate.execution.snapshot import Location, Snapshot
from foveate.gradients.int8 import has_dynamic_quantization
from foveate.modules.adapters import Function, TensorInput
from foveate.modules.logits import BatchModule, compute_logits
from foveate.modules.modes import use_eager_eval_mode, use_eval_mode
from foveate.modules.outputs import OutputCache, reset_output_analyses
from foveate.modules.references import is_library_code

_REPEAT_COUNT = 9  # a private generator with few outcomes may repeat one by chance
_QUERY_DISTANCES = (1 / 255, 8 / 255, 0.3)  # between two queries, in the test for state


class StateMonitor:
    """Holds the `initial` state of a model that mutates as it runs.

    State that does not affect the output, such as a counter, a log or an exact cache, is allowed.
    """

    def __init__(self, model: nn.Module, initial: Snapshot) -> None:
        self._model, self._initial = model, initial
        self.volatile: set[Location] = set()  # any pass may change these, so digests omit them
        buffers = dict(model.named_buffers())
        self._counter_names = [name for name in initial.list_changed_weights() if name in buffers]

    def restore_buffers(self) -> None:
        """Reset the buffers that count calls, so that the state dict is left unchanged."""
        for name in self._counter_names:
            if (saved := self._initial.weights.get(name)) is not None:
                self._model.get_buffer(name).data = saved.clone()

    def check_weights(self) -> None:
        """Raise FoveateError if a parameter, or a buffer that is not a counter, has changed."""
        changed = self._initial.list_changed_weights()
        if changed := [name for name in changed if name not in self._counter_names]:
            raise self.create_error(changed)

    def check_logits(self, run: Callable[[], Tensor], expected: Tensor) -> None:
        """Raise FoveateError unless `run` returns the `expected` logits from the initial state."""
        with self.use_initial_state():
            is_independent = is_close(run(), expected)
        if not is_independent:
            raise self.create_error()

    @contextmanager
    def use_initial_state(self) -> Iterator[None]:
        """Restore the initial state, and on exit the current one, with its counters and logs."""
        current = Snapshot(self._model)
        self._initial.restore()
        try:
            yield
        finally:
            current.restore()

    def create_error(self, changed_weights: Sequence[str] = ()) -> FoveateError:
        """Restore the initial state, and return the error that rejects the model as stateful."""
        self._initial.restore()
        changed = changed_weights[0] if changed_weights else "its state, and then its output"
        return FoveateError(
            f"The model keeps state: running it changed {changed}. Results would depend on the "
            "order of the queries. Its state has been restored. Freeze it, or make each call "
            "start from a copy."
        )


@dataclass(frozen=True)
class ModelProperties:
    """The result of `validate_model`."""

    model: nn.Module  # with any adapter that it needs
    images: Batch  # the two validation images
    logits: Tensor
    randomness: Randomness
    is_repeatable: bool = True  # the same images and keys give the same logits
    is_batch_dependent: bool = False  # the first image's logits depend on the second image
    state: StateMonitor | None = None  # if the model holds an optimiser, or mutates as it runs
    output_cache: OutputCache | None = None  # keeps the analysis of the output of `model`

    @contextmanager
    def forbid_weight_changes(self) -> Iterator[None]:
        """Raise FoveateError if a parameter is updated. Validation can miss rare updates."""
        weights = [weight for weight in self.model.parameters() if not weight.is_inference()]
        versions = [weight._version for weight in weights]
        yield
        if versions == [weight._version for weight in weights]:
            return
        if self.state:
            with use_eval_mode(self.model):
                self.state.check_weights()  # which also restores them
        raise FoveateError(
            "The model keeps state: a forward pass changed its weights. Reload it, and freeze it."
        )

    def is_current(self) -> bool:
        """Return whether the model still gives `logits` on `images`; True if not repeatable."""
        if not self.is_repeatable:
            return True
        with use_eager_eval_mode(self.model), use_full_float32(), torch.no_grad():
            logits = _run_model(self.model, self.images, self.randomness)[0]
        return logits.shape == self.logits.shape and is_close(logits, self.logits)


def validate_model(model: nn.Module, images: Batch) -> ModelProperties:
    """Run `model` a few times on two of the `images`, and return its properties.

    Raises:
        FoveateError: If it fails, keeps state or is batch-dependent. Its state is restored first.
    """
    pair = images[[0, min(1, len(images) - 1)]]
    pair = replace(pair, ids=rng.make_keys_unique(pair.ids)).seeded(0, "probe")
    # Add noise: all crops of a blank image are equal, so a random model would seem deterministic.
    pair = pair.with_pixels(pair.pixels.detach().float().lerp(pair.noise(pair.ids).abs(), 0.02))
    reset_output_analyses(model)
    with use_eager_eval_mode(model), use_full_float32():
        snapshot, cache = Snapshot(model), OutputCache()
        cache.get_analysis(model)  # so that all the passes below share it
        try:
            with torch.no_grad():
                properties = replace(_measure_properties(model, pair), output_cache=cache)
        except (FoveateError, torch.OutOfMemoryError):
            snapshot.restore()
            raise
        except Exception as error:
            with suppress(Exception), torch.enable_grad():  # test-time adaptation needs gradients
                _run_model(model, pair)
            raise _diagnose_failure(model, snapshot, error, tuple(pair.pixels.shape)) from error
        if (changes := snapshot.find_changes()) or snapshot.has_optimizer:
            properties = replace(properties, state=StateMonitor(model, snapshot))
            with torch.no_grad():
                _check_state(properties, snapshot, changes.values())
        if properties.is_batch_dependent and not has_dynamic_quantization(model):
            snapshot.restore()
            raise FoveateError(
                "The model's output for an image depends on the others in its batch, so results "
                "would change with the batch size. The usual cause is batch norm without running "
                "statistics."
            )
    return properties


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether the tensors are equal up to float32 rounding."""
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual, expected, rtol=0, atol=1e-5 * scale, equal_nan=True)


def has_user_code(model: nn.Module) -> bool:
    """Return whether `model` has a hook, a function or a layer that no known library defines."""
    return any(
        isinstance(layer, Function)
        or layer._forward_hooks
        or layer._forward_pre_hooks
        or not is_library_code(layer)
        for layer in model.modules()
    )


def _run_model(
    model: nn.Module, images: Batch, randomness: Randomness = Randomness.GLOBAL
) -> tuple[Tensor, bytes | None]:
    """Return the logits, and the final state of the global generators if `model` used them."""
    with randomness.use_image_keys(images):
        initial_state = rng.get_global_state(images.device)
        logits = compute_logits(model, images.copied())
        final_state = rng.get_global_state(images.device)
    return logits, None if final_state == initial_state else final_state


def _measure_properties(model: nn.Module, pair: Batch) -> ModelProperties:
    try:
        logits, rng_state = _run_model(model, pair)
    except (TypeError, AttributeError):
        if not isinstance(model, BatchModule):
            raise
        logits, rng_state = _run_model(model := TensorInput(model), pair)
    other_pixels = torch.cat([pair.pixels[:1], pair.noise(pair.ids)[1:].abs() ** 3])
    other_logits, other_rng_state = _run_model(model, pair.with_pixels(other_pixels))
    is_first_unchanged = is_close(other_logits[0], logits[0])
    repeat_count = _REPEAT_COUNT if has_user_code(model) else 0 if is_first_unchanged else 1
    if not all(is_close(_run_model(model, pair)[0], logits) for _ in range(repeat_count)):
        return ModelProperties(model, pair, logits, Randomness.PRIVATE, is_repeatable=False)
    # Randomness that seldom changes the logits still advances a generator.
    randomness = Randomness.NONE if rng_state is None else Randomness.GLOBAL
    if rng_state and _has_only_per_image_noise(model, pair):
        logits, randomness = _run_model(model, pair, Randomness.NOISE)[0], Randomness.NOISE
    elif not rng_state and isinstance(model, BatchModule) and model.reads_keys:
        samples = (pair.seeded(0, "probe", index) for index in range(3))
        if not all(is_close(_run_model(model, keyed, randomness)[0], logits) for keyed in samples):
            randomness = Randomness.KEYS
    is_dependent = rng_state == other_rng_state and not is_first_unchanged
    return ModelProperties(model, pair, logits, randomness, is_batch_dependent=is_dependent)


def _has_only_per_image_noise(model: nn.Module, pair: Batch) -> bool:
    """Return whether `KeyedNoise` replaces every random call, and each scales with the batch."""
    row_counts = []
    for images in (pair, pair.concatenate(pair)):
        with KeyedNoise(images.draw_keys()) as noise:
            if _run_model(model, images)[1]:
                return False
        row_counts.append(noise.rows_per_image)
    return row_counts[0] == row_counts[1]


def _check_state(properties: ModelProperties, initial: Snapshot, changes: Iterable[object]) -> None:
    """Raise FoveateError if one query affects the next; otherwise record the volatile locations."""
    state, pair = properties.state, properties.images
    assert state is not None

    def run_model(images: Batch) -> Tensor:
        return _run_model(properties.model, images)[0]

    state.check_weights()
    if properties.is_batch_dependent and (changed_weights := initial.list_changed_weights()):
        raise state.create_error(changed_weights)
    # Include a new image, because the model may already have cached the user's.
    unseen = pair.noise(rng.derive_keys(pair.ids, "unseen")).abs()
    query = pair.with_pixels(torch.cat([pair.pixels[:1], unseen[1:]]))
    direction = pair.noise(rng.derive_keys(pair.ids, "history")).sign()
    if properties.is_repeatable:
        for distance in _QUERY_DISTANCES:
            next_query = query.with_pixels(query.pixels.add(direction, alpha=distance).clamp_(0, 1))
            with state.use_initial_state():
                run_model(query)
                expected = run_model(next_query)
            state.check_logits(partial(run_model, next_query), expected)
    elif not all(map(_is_counter, changes)) or _is_varied_by_state(state, lambda: run_model(pair)):
        raise state.create_error()
    warm_state = Snapshot(properties.model)  # lazy tables are filled; counters and logs continue
    run_model(query)
    state.volatile = set(warm_state.find_changes())
    state.restore_buffers()


def _is_counter(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, Tensor) and value.numel() == 1)


def _is_varied_by_state(state: StateMonitor, run: Callable[[], Tensor]) -> bool:
    """Return whether `run` is repeatable from the initial state, unlike a private generator."""
    samples = []
    for _ in range(_REPEAT_COUNT):
        with state.use_initial_state():
            samples.append(run())
    return all(is_close(sample, samples[0]) for sample in samples)


def _diagnose_failure(
    model: nn.Module, initial: Snapshot, error: Exception, shape: tuple[int, ...]
) -> FoveateError:
    """Restore the `initial` state, and return a FoveateError that explains `error`."""
    if not all(map(_is_counter, initial.find_changes().values())):
        return StateMonitor(model, initial).create_error(initial.list_changed_weights())
    initial.restore()
    return FoveateError(
        f"The model cannot take images of shape {shape} ({summarize_error(error)}). Check "
        f"{spell_option('--input-size')} and {spell_option('--channels')}. It must accept any "
        "batch size, and keep no state between calls."
    )
