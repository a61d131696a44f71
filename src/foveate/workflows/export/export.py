"""`export`: prepare a model, trace it, and write the verified `.pt2` or `.onnx` file."""

import io
import json
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from foveate.core import rng
from foveate.core.errors import FoveateError, require, require_range, spell_option
from foveate.core.precision import use_default_autograd_mode, use_full_float32
from foveate.data.dataset import BUNDLED_PHOTOS
from foveate.data.images import MAX_INPUT_SIDE, read_image
from foveate.execution.snapshot import Snapshot
from foveate.foveations import CenterCrop, Foveated, Foveation, parse_foveation
from foveate.foveations.resample import resize_images
from foveate.models.classifier import find_classifier
from foveate.models.loading import load_model
from foveate.modules.adapters import BoundedBatch, Function, Model, convert_to_module
from foveate.modules.copying import copy_model
from foveate.modules.modes import use_eval_mode
from foveate.runs.written_files import write_output_file
from foveate.workflows.export.tracing import create_inputs, trace_model, verify_export

_CPU = torch.device("cpu")


def export(
    model: str | Path | Model,
    out: str | Path,
    *,
    size: int | tuple[int, int] | None = None,
    foveation: str | Foveation | None = None,
    channels: int | None = None,
) -> Path:
    """Write `model` as a file that maps `(N, C, H, W)` images in [0, 1] to the model's scores.

    A random model's file has a second input, `seeds`: `(N,)` int64, which the caller must take
    from the system's entropy for every call. The file is written only if it reproduces the
    model's outputs for the same seeds.

    Args:
        model: A module, or anything that `load_model` accepts. It is not modified.
        out: The output path, ending in `.pt2` or `.onnx`.
        size: The file's input side, or `(height, width)`, in pixels. Defaults to the network's.
        foveation: A foveation to apply, replacing any that `model` has.
        channels: The number of input channels. Defaults to the model's, or else 3.

    Returns:
        The output path.

    Raises:
        FoveateError: If `out` or `size` is invalid, or the model cannot be traced, needs boxes,
            samples outside torch's global generator, or gives different outputs from the file.
    """
    out, option = Path(out), spell_option("--out")
    require(out.suffix in (".pt2", ".onnx"), f"{option} must end in .pt2 or .onnx, got {out}.")
    require(out.parent.is_dir(), f"The directory {out.parent} does not exist.")
    require(not out.is_dir(), f"{option} must name a file, but {out} is a directory.")
    with use_default_autograd_mode(), torch.no_grad(), use_full_float32(), rng.use_seed(0, _CPU):
        module = _prepare_model(model, foveation)
        images = _load_example_images(module, size, channels)
        with _restore_functions(module), use_eval_mode(module), _translate_errors(out.suffix):
            reference, program = trace_model(module, images)
            has_seeds = "seeds" in program.graph_signature.user_inputs
            metadata = _create_metadata(module, images, has_seeds)
            if out.suffix == ".onnx":
                from foveate.workflows.export.onnx import serialize_onnx  # optional dependencies

                content, run_file = serialize_onnx(program, metadata)
            else:
                content, run_file = _serialize_pt2(program, metadata)
            verify_export(reference, run_file, create_inputs(images, has_seeds))
    write_output_file(out, content)
    return out


def _prepare_model(model: str | Path | Model, foveation: str | Foveation | None) -> nn.Module:
    """Return a float32 copy of `model` on the CPU, with `foveation` applied."""
    if isinstance(model, str | Path):
        module = load_model(model)
    else:
        module = copy_model(convert_to_module(model))
    module = _unwrap_bounded_graphs(getattr(module, "_orig_mod", module))  # undo torch.compile
    if foveation:
        module = module if isinstance(module, Foveated) else Foveated(module, CenterCrop())
        module.foveation = parse_foveation(foveation)
    for layer in module.modules():
        if isinstance(layer, Foveated):
            require(
                not layer.foveation.needs_boxes,
                f"{layer.foveation} cannot be exported: it needs boxes, which are not an input.",
            )
        if isinstance(layer, Function):  # its networks are not copied, so they cannot be converted
            require(
                all((p.device, p.dtype) == (_CPU, torch.float32) for p in layer.parameters()),
                "A function can be exported only if its networks are on the CPU, in float32.",
            )
    return module.to(_CPU, torch.float32)


def _unwrap_bounded_graphs(model: nn.Module) -> nn.Module:
    """Unwrap graphs that only have a maximum batch size. The exported file retains that bound."""
    if isinstance(model, BoundedBatch) and model.min_size <= 2 and model.size_step == 1:
        return model.graph
    if not isinstance(model, Function):
        for name, child in list(model.named_children()):
            model.add_module(name, _unwrap_bounded_graphs(child))
    return model


def _restore_functions(model: nn.Module) -> ExitStack:
    """Return a context that undoes changes to the networks of functions, which are not copies."""
    stack = ExitStack()
    for layer in model.modules():
        if isinstance(layer, Function):
            stack.callback(Snapshot(layer).restore)
    return stack


def _load_example_images(
    model: nn.Module, size: int | tuple[int, int] | None, channels: int | None
) -> Tensor:
    classifier = find_classifier(model)
    framing = getattr(model, "framing", None) or getattr(classifier, "framing", None)
    shape = (size, size) if isinstance(size, int) else size or (framing and framing.size)
    if not shape:
        raise FoveateError(f"The model's input size is unknown. Pass {spell_option('--size PX')}.")
    for side in shape:
        require_range("--size", side, 1, MAX_INPUT_SIDE)
    channels = channels or (classifier.channels if classifier else 3)
    paths = sorted(BUNDLED_PHOTOS.glob("*.jpg"))
    images = torch.cat([resize_images(read_image(path)[None], shape) for path in paths])
    return images[:, torch.arange(channels) % 3].clamp(0, 1)


def _create_metadata(model: nn.Module, images: Tensor, has_seeds: bool) -> str:
    classifier = find_classifier(model)
    classes = classifier.classes if classifier else None
    metadata = {
        "format": 2,
        "input": list(images.shape[1:]),
        "seeds": has_seeds,
        "foveation": str(model.foveation) if isinstance(model, Foveated) else None,
        "classes": classes and list(map(classes.get_name, range(len(classes)))),
    }
    return json.dumps(metadata)


def _serialize_pt2(program: ExportedProgram, metadata: str) -> tuple[bytes, Callable[..., Tensor]]:
    """Return the file's content, and a function that runs that content."""
    torch.export.save(program, buffer := io.BytesIO(), extra_files={"foveate.json": metadata})
    return buffer.getvalue(), torch.export.load(io.BytesIO(buffer.getvalue())).module()


@contextmanager
def _translate_errors(suffix: str) -> Iterator[None]:
    """Raise exporter failures as one-line FoveateErrors, and suppress logs and warnings."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except FoveateError:
        raise
    except Exception as error:  # tracing user code can raise any exception
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0][:300]
        if missing := re.search(r"No ONNX function found for <\w+\(op='([\w.]+)'", str(error)):
            reason = f"the operator {missing[1]} has no translation to ONNX. Export it as .pt2"
        elif "Constraints violated" in reason:
            reason = "it fixes the batch size. Use x.shape[0] instead of len(x)"
        elif re.fullmatch(r"\w+\.\w+\.\w+", reason):  # an UnsupportedOperatorException's message
            reason = f"torch.export cannot trace the operator {reason}"
        raise FoveateError(f"The model cannot be exported as {suffix}: {reason}.") from error
    finally:
        logging.disable(previous_level)
