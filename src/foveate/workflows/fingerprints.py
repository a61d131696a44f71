"""The check that a run directory's results come from the current images and models."""

from collections.abc import Mapping
from dataclasses import asdict, replace

import pandas as pd
import torch
from torch import nn

from foveate.attacks.patch_defence import PatchDefence
from foveate.data.dataset import Dataset
from foveate.evaluation.goal import Goal
from foveate.evaluation.sample_scores import compute_final_scores
from foveate.execution.fingerprint import ModelFingerprint
from foveate.execution.runner import Runner
from foveate.execution.validation import has_user_code
from foveate.runs.code_records import get_component_name, verify_code
from foveate.runs.directory import RunDirectory
from foveate.runs.image_records import NO_CLASS, build_image_records, read_image_records
from foveate.workflows.preparation import RunContext

_IMAGE_COUNT = 4  # on which a model's logits and gradients are recorded


def verify_fingerprints(
    run_directory: RunDirectory, context: RunContext, runners: Mapping[str, Runner]
) -> None:
    """Raise SettingsConflict if the stored images or models differ; record any that are new.

    `runners` are the run's models by defence name.
    """
    dataset, record = context.dataset, run_directory.record
    has_results = run_directory.has_results()
    if is_format_1 := has_results and "behaviour" not in record:
        format_1_dataset = _verify_format_1(run_directory, context, runners)
    _verify_images(run_directory, dataset)
    _verify_behaviour(run_directory, dataset, runners)
    if "code" in record or not has_results:
        components = {get_component_name(name): runner for name, runner in runners.items()}
        verify_code(run_directory, components)
    else:
        run_directory.require_settings(
            not any(_may_have_hidden_settings(runner.model) for runner in runners.values()),
            "results of an earlier release, which did not store the model's code and settings",
        )
    record["entries"], run_directory.settings["data"] = len(dataset), dataset.fingerprint()
    if is_format_1:
        run_directory.add_part("format-1", [], {"marks": build_image_records(format_1_dataset)})


def _verify_images(run_directory: RunDirectory, dataset: Dataset) -> None:
    """Require each stored image to be in `dataset` with the same content, boxes and class."""
    if not len(stored := read_image_records(run_directory)):
        return

    def reject_changed(is_changed: pd.Series, change: str) -> None:
        names = stored.index[is_changed.fillna(False).astype(bool)]
        run_directory.require_settings(
            not len(names),
            f"different data: {len(names)} of its images, such as {min(names, default='')}, "
            f"{change}",
        )

    current = build_image_records(dataset).astype({"mark": "Int64"}).set_index("file")
    current = current.reindex(stored.index)
    reject_changed(current.mark.isna(), "are not among the selected images")
    reject_changed(stored.mark != current.mark, "have changed in content, label or boxes")
    reject_changed(
        stored.box_key.notna() & (stored.box_key != current.box_key), "have different boxes"
    )
    reject_changed(
        stored.class_index.notna() & (stored.class_index != current.class_index),
        "have a label that now means another of the model's classes",
    )
    if dataset.source.classes and dataset.needs_labels:
        problems = run_directory.read_table("*", "problems").reindex(columns=["file", "reason"])
        # Formats 1 and 2 stored no class for an image without results, whatever the cause.
        other_faults = problems.file[~problems.reason.astype(str).str.startswith("the label")]
        reject_changed(
            stored.class_index.isna()
            & (current.class_index != NO_CLASS)
            & ~stored.index.isin(other_faults),
            "have a label whose class an earlier release did not store",
        )


def _verify_behaviour(
    run_directory: RunDirectory, dataset: Dataset, runners: Mapping[str, Runner]
) -> None:
    """Compare each model's `ModelFingerprint` with the stored one, on the same few images."""
    stored = run_directory.record.get("behaviour")
    if not stored:
        stored = {"images": dataset.first_images(_IMAGE_COUNT).names, "models": {}}
    run_directory.require_settings(set(stored["images"]) <= set(dataset.names), "different data")
    subset = replace(dataset, names=stored["images"], needs_boxes=False)
    images = subset.first_images(_IMAGE_COUNT).images
    assert images is not None
    for name, runner in runners.items():
        current = ModelFingerprint.from_runner(runner, images)
        difference = current.find_difference(stored["models"].setdefault(name, asdict(current)))
        run_directory.require_settings(
            not difference,
            f"a different {get_component_name(name)}: its {difference} are not those stored",
        )
    run_directory.record["behaviour"] = stored


def _may_have_hidden_settings(model: nn.Module) -> bool:
    """Return whether `model` could have a setting that its logits on a few images do not show."""
    return has_user_code(model) or any(isinstance(part, PatchDefence) for part in model.modules())


def _verify_format_1(
    run_directory: RunDirectory, context: RunContext, runners: Mapping[str, Runner]
) -> Dataset:
    """Compare the one digest of all images, and an audit's clean margins. Return those images."""
    require_settings, settings = run_directory.require_settings, run_directory.settings
    require_settings(
        run_directory.kind == "audit",
        "results of an earlier release, which stored no outputs that identify the model",
    )
    stored_names = context.dataset.names[: run_directory.record["entries"]]
    dataset = replace(context.dataset, names=stored_names)
    require_settings(dataset.fingerprint() == settings["data"], "different data")
    if len(results := run_directory.read_table("audit", "results")):
        for name, rows in results[results.attacker == "clean"].groupby("foveation"):
            require_settings(name in runners, f"{name!r} too, which this call does not include")
            chunk = dataset.select_names(rows.file).first_images(2 * _IMAGE_COUNT)
            images, labels = context.unpack_chunk(chunk)
            goal, seed = Goal(labels, settings["top_k"]), context.options.seed
            scores = compute_final_scores(
                runners[name], images, goal, seed, settings["scoring_draws"]
            )
            expected = torch.tensor(rows.set_index("file").margin[chunk.names].tolist())
            require_settings(
                (scores.margins.mean(1).cpu() - expected).norm() <= 1e-3 * expected.norm(),
                f"a different model as {name!r}: its clean margins are not those stored",
            )
    return dataset
