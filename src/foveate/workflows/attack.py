"""`foveate attack`: adversarial examples as 8-bit PNG files, scored as they are read back."""

import io
from functools import partial
from pathlib import Path

import pandas as pd
from torch import Tensor

from foveate.attacks.ensemble import protocol
from foveate.attacks.ensemble.adaptive import Adaptive
from foveate.attacks.pgd import check_not_l1
from foveate.core.errors import require, require_range
from foveate.core.precision import use_default_autograd_mode
from foveate.data.base import BoxFrame, Data
from foveate.data.chunks import Chunk
from foveate.data.images import decode_image, to_pillow
from foveate.evaluation.goal import Goal
from foveate.evaluation.judge import Judge
from foveate.execution.runner import Runner
from foveate.foveations import Foveation, parse_foveation
from foveate.models.loading import DEFAULT_MODEL
from foveate.report.attack_paper import write_attack_paper
from foveate.report.markup import encode_csv
from foveate.runs import distributed
from foveate.runs.directory import RunDirectory
from foveate.runs.parts import WRITTEN_TABLE
from foveate.runs.stages import ChunkResults, ProgressCallback, ignore_progress, run_stage
from foveate.runs.written_files import WrittenFiles
from foveate.threats import EightBit, Linf, Norm, Threat, create_threat
from foveate.threats.budgets import Budget, parse_budgets, resolve_patch_option
from foveate.workflows.fingerprints import verify_fingerprints
from foveate.workflows.model_under_test import InputSize, ModelSpec, resolve_model
from foveate.workflows.preparation import RunContext, RunOptions, prepare_run


@use_default_autograd_mode()
def attack(
    data: Data,
    model: ModelSpec = DEFAULT_MODEL,
    *,
    out: str | Path,
    foveation: str | Foveation | None = None,
    eps: Budget | None = None,
    norm: Norm = "linf",
    patch: int | None = None,
    top_k: int = 1,
    reject: int | None = None,
    effort: str = "standard",
    limit: int | None = None,
    first: int | None = None,
    size: int | None = None,
    input_size: InputSize = None,
    seed: int = 0,
    longest_side: int | None = None,
    box_frame: BoxFrame | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    restrict_classes: bool = False,
    allow_chance: bool = False,
    batch_size: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> pd.DataFrame:
    """Write a PNG under `out` for each image that the adaptive attacker fools.

    `out/paper/` gets a table and a methods paragraph. Calling again resumes.
    Arguments that are not described here are those of `audit`.

    Args:
        foveation: Applied to the model's input. By default the model's own, if any.
        eps: One budget, of at least 1/255. By default it is the largest of an audit's.

    Returns:
        The manifest, with a row for each image, which is also written to `manifest.csv`.

    Raises:
        FoveateError: As for `audit`, or if the examples cannot be stored as 8-bit PNG files.
    """
    options = RunOptions.from_arguments(locals())
    norm, budgets = resolve_patch_option(norm, eps, patch)
    threat = create_threat(norm)
    check_not_l1(threat)
    attacker = Adaptive(top_k=top_k, reject=reject, effort=effort)
    *smaller_budgets, budget = parse_budgets(budgets, threat)
    require(budgets is None or not smaller_budgets, f"attack takes one eps, got {budgets}.")
    require(
        255 * budget > 1 - 1e-4, f"An 8-bit file needs an eps of 1/255 or more, got {budget:g}."
    )
    rounded_budget = int(255 * budget + 1e-4) / 255 if isinstance(threat.ball, Linf) else budget

    dataset = options.open_dataset(data)
    loaded = resolve_model(model, dataset, input_size, size)
    channels = loaded.classifier.channels
    require(channels in (1, 3), f"A PNG file holds 1 or 3 channels, got {channels}.")
    foveation = parse_foveation(foveation or loaded.foveation)
    boxes_needed_by = str(foveation) if foveation.needs_boxes else ""
    is_patch = protocol.is_patch_threat(threat)
    context = prepare_run(
        dataset, loaded, options, top_k, boxes_needed_by, resize_to_input=is_patch
    )
    runner = context.model.create_runner(foveation)
    require_range("--reject", reject, 0, runner.class_count - 1)
    png_names = set(map(_get_png_name, context.dataset.names))
    require(len(png_names) == len(context.dataset), "Two images would be saved under one name.")

    settings = {
        "foveation": str(foveation),
        "eps": budget,
        "norm": str(threat),
        "top_k": top_k,
        "reject": reject,
        "protocol": protocol.get_protocol_name(effort),
    }
    notes = {"protocol": protocol.describe_protocol(effort), "is_random": runner.is_random}
    update = partial(verify_fingerprints, context=context, runners={str(foveation): runner})
    with context.open_run_directory("attack", out, settings, notes, update=update) as run_directory:
        threat, files = EightBit(threat.at(rounded_budget)), run_directory.files
        attack_chunk = partial(_attack_chunk, context, runner, threat, attacker, files)
        chunk_size = context.model.runner.batch_size
        run_stage(run_directory, "attack", context.dataset, attack_chunk, chunk_size, progress)
        manifest = _read_manifest(run_directory)
        if distributed.get_rank() == 0:
            files.write("manifest.csv", encode_csv(manifest))
            write_attack_paper(run_directory)
    return manifest


def _attack_chunk(
    context: RunContext,
    runner: Runner,
    threat: Threat,
    attacker: Adaptive,
    files: WrittenFiles,
    chunk: Chunk,
) -> ChunkResults:
    """Attack `chunk`, save its adversarial examples, and yield its rows of the manifest."""
    originals, labels = context.unpack_chunk(chunk, attacker.reject)
    images = originals.with_pixels((255 * originals.pixels).round_().div_(255))
    goal = Goal(labels, attacker.top_k, reject=attacker.reject).check_classes(runner.class_count)
    judge = Judge(runner, images, goal, threat, context.options.seed)
    failed_checks = attacker.run(judge)

    examples, reloaded = images.with_pixels(judge.examples()), images.copied()
    pngs = [_encode_png(examples.get_image(index)) for index in range(len(chunk.names))]
    for index, png in enumerate(pngs):
        decoded = decode_image(png, max(images.pixels.shape), images.pixels.shape[1])
        reloaded.get_image(index).copy_(decoded.pixels)
    result = judge.score(reloaded.pixels)

    example_paths, source_paths = [], []
    for index, is_fooled in enumerate(result.fooled.tolist()):
        # If the budget is measured from a resized or rounded copy, the user needs that copy too.
        needs_source = is_fooled and (
            context.options.size
            or images.sizes[index].max() == context.dataset.longest_side
            or not images.get_image(index).allclose(originals.get_image(index))
        )
        name = _get_png_name(chunk.names[index])
        example = pngs[index] if is_fooled else None
        source = _encode_png(images.get_image(index)) if needs_source else None
        example_paths.append(_write_or_remove(files, f"images/{name}", example))
        source_paths.append(_write_or_remove(files, f"resized/{name}", source))

    get_class_name = partial(context.model.classes.get_name, reject=goal.reject)
    manifest = {
        "file": chunk.names,
        "status": list(map(str, result.status)),
        "adversarial": example_paths,
        "label": list(map(get_class_name, labels.tolist())),
        "prediction": list(map(get_class_name, result.predictions.tolist())),
        "norm": result.norms.tolist(),
        "accuracy": result.accuracy.tolist(),
        "failed_checks": " ".join(failed_checks),
    }
    written = pd.DataFrame({"path": [path for path in example_paths + source_paths if path]})
    yield 1, {"manifest": pd.DataFrame(manifest), WRITTEN_TABLE: written}


def _read_manifest(run_directory: RunDirectory) -> pd.DataFrame:
    manifest = run_directory.read_table("attack", "manifest")
    if len(problems := run_directory.read_table("attack", "problems")):
        skipped = problems[problems.skipped]
        skipped_rows = skipped[["file"]].assign(status="left out: " + skipped.reason)
        manifest = pd.concat([manifest, skipped_rows])
    return manifest.sort_values("file", ignore_index=True).convert_dtypes()


def _write_or_remove(files: WrittenFiles, name: str, content: bytes | None) -> str:
    """Return the relative path written. Without `content`, delete an interrupted run's file."""
    if content is None:
        files.remove(name)
        return ""
    return files.write(name, content).relative_to(files.root).as_posix()


def _get_png_name(name: str) -> str:
    """Return a relative path for the image `name` that stays inside the run directory."""
    require(not Path(name).anchor, f"{name} is an absolute path, and cannot name a saved file.")
    name = Path(*("__" if part == ".." else part for part in Path(name).parts)).as_posix()
    return name if name.lower().endswith(".png") else f"{name}.png"


def _encode_png(image: Tensor) -> bytes:
    to_pillow(image).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()
