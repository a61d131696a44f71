"""Tracing a model into a verified `ExportedProgram` that samples only from a `seeds` input."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.nn.utils import parametrize

from foveate.core import rng
from foveate.core.errors import require
from foveate.data.batch import Batch
from foveate.execution.randomness import Randomness
from foveate.execution.validation import ModelProperties, validate_model
from foveate.foveations.crops import compute_center_crop
from foveate.models.classifier import Classifier
from foveate.modules.logits import compute_logits, compute_scores
from foveate.workflows.export.seeding import (
    SeededGraph,
    has_random_operators,
    remove_unused_random_operators,
)


class ExportWrapper(nn.Module):
    """The function that an exported file computes. `seeds` become the batch's random keys."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, images: Tensor, seeds: Tensor | None = None) -> Tensor:
        batch = Batch.wrap(images.clone())
        if seeds is not None:
            torch._check(seeds.shape[0] == images.shape[0])
            batch = batch.with_keys(seeds)
        if isinstance(self.model, Classifier) and images.shape[2:] != self.model.framing.size:
            views = self.model.framing.views(batch, compute_center_crop(batch, self.model.framing))
            batch = replace(Batch.wrap(views), keys=batch.keys)
        # After a change of grad mode, torch.export fails if an unused operator reads the output.
        return _compute_raw_scores(self.model, batch).clone()


def trace_model(model: nn.Module, images: Tensor) -> tuple[nn.Module, ExportedProgram]:
    """Return the reference module that the exported file must reproduce, and its traced program."""
    properties = _validate_for_export(model, images)
    wrapper = ExportWrapper(properties.model)
    inputs = create_inputs(images, has_seeds=properties.randomness is Randomness.KEYS)
    # A parametrised weight is traced as a constant, unless it may be random.
    uses_generator = properties.randomness in (Randomness.NOISE, Randomness.GLOBAL)
    with nullcontext() if uses_generator else parametrize.cached():
        program = _export_program(wrapper, inputs)
    if has_random_operators(program.graph):
        verify_export(wrapper, program.module(), inputs)
        remove_unused_random_operators(program.graph)
        program.graph_module.recompile()
    if not has_random_operators(program.graph):
        return wrapper, program
    seeded_graph = SeededGraph(program.module(check_guards=False))
    return seeded_graph, _export_program(seeded_graph, create_inputs(images, has_seeds=True))


def create_inputs(images: Tensor, has_seeds: bool) -> tuple[Tensor, ...]:
    return (images, rng.generate_keys(len(images), images.device)) if has_seeds else (images,)


def verify_export(
    model: nn.Module, exported: Callable[..., Tensor], inputs: tuple[Tensor, ...]
) -> None:
    """Raise FoveateError if `exported` differs from `model` at batch sizes that were not traced.

    One image may differ, because rounding can flip a near tie in a discrete choice.
    """
    errors = []
    images, *seeds = inputs
    for index, batch in enumerate((images, images[:1].flip(3), images[1:2].flip(3))):
        arguments = batch, *(rng.derive_keys(keys[: len(batch)], index) for keys in seeds)
        seed = rng.hash_to_key("export", index) % 2**63
        with rng.use_seed(seed, images.device), torch.compiler.set_stance("force_eager"):
            expected = model(*arguments)
        with rng.use_seed(seed, images.device):
            errors += _compute_errors(exported(*arguments), expected).tolist()
    require(
        sum(not error < 2e-3 for error in errors) < 2,
        "The model cannot be exported: for the same seeds, the file's outputs differ. The usual "
        "cause is an operation outside torch, or control flow that depends on pixel values.",
    )


def _compute_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Return each image's maximum error, relative to its score range or to its only score."""
    finite = expected.nan_to_num(0, 0, 0)
    magnitude = finite.abs().amax(1)
    score_range = finite.amax(1) - finite.amin(1) if expected.shape[1] > 1 else magnitude
    errors = (actual - expected).abs().where(actual != expected, 0)  # infinities may be equal
    return errors.amax(1) / (score_range + 0.01 * magnitude + 0.01)


def _compute_raw_scores(model: nn.Module, images: Batch) -> Tensor:
    """Return the scores with any final softmax or sigmoid, which `Classifier.forward` undoes."""
    if not (isinstance(model, Classifier) and type(model).forward is Classifier.forward):
        return compute_scores(model, images)
    scores = _compute_raw_scores(model.network, model.normalize_images(images))
    return scores if model.class_subset is None else scores[:, model.class_subset]


def _validate_for_export(model: nn.Module, images: Tensor) -> ModelProperties:
    with torch.compiler.set_stance("force_eager"):
        properties = validate_model(model, Batch.of(images))
        rng_state = rng.get_non_torch_state()
        compute_logits(properties.model, Batch.wrap(images[:2].clone()), properties.output_cache)
    require(
        properties.randomness is not Randomness.PRIVATE and rng.get_non_torch_state() == rng_state,
        "The model cannot be exported: it samples from NumPy, Python or a private generator, so "
        "the file would repeat one sample. Use torch.rand or torch.randn.",
    )
    return properties


def _export_program(model: nn.Module, inputs: tuple[Tensor, ...]) -> ExportedProgram:
    """Run `torch.export` with a dynamic batch size, and strip example inputs and local paths."""
    with torch.compiler.set_stance("force_eager"):
        model(*(tensor[:2] for tensor in inputs))  # fills its caches with real, not fake, tensors
    examples = tuple(tensor[:3].clone() for tensor in inputs)
    may_be_bounded = any(isinstance(layer, fx.GraphModule) for layer in model.modules())
    batch_dim = Dim.DYNAMIC if may_be_bounded else Dim("batch")
    program = torch.export.export(model, examples, dynamic_shapes=({0: batch_dim},) * len(inputs))
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    program.example_inputs = None
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    return program
