"""`foveate audit`: the accuracy of each defence on clean images and against three attackers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from foveate.attacks.ensemble import protocol
from foveate.attacks.function import Attacks, resolve_attacks
from foveate.attacks.pgd import check_not_l1
from foveate.core.errors import FoveateError, require, require_range, spell_option
from foveate.core.precision import use_default_autograd_mode
from foveate.data.base import BoxFrame, Data
from foveate.evaluation.inputs import check_scoring_settings
from foveate.evaluation.sample_scores import DEFAULT_SCORING_SAMPLES
from foveate.execution.runner import Runner
from foveate.foveations import CenterCrop, Foveated, Foveation, parse_foveation
from foveate.models.loading import DEFAULT_MODEL
from foveate.modules.adapters import Model
from foveate.results.audit import Audit
from foveate.results.base import AuditRequest
from foveate.runs.stages import ProgressCallback, ignore_progress
from foveate.threats import Norm, create_threat
from foveate.threats.budgets import (
    Budgets,
    check_not_per_image,
    parse_budgets,
    resolve_patch_option,
)
from foveate.workflows.audit.attackers import AuditContext
from foveate.workflows.audit.resume import open_audit_directory, run_missing_jobs
from foveate.workflows.model_under_test import (
    InputSize,
    LoadedModel,
    ModelSpec,
    ModelUnderTest,
    resolve_model,
)
from foveate.workflows.preparation import RunOptions, prepare_run
from foveate.workflows.reporting import InterimCallback, run_and_report

DEFAULT_FOVEATIONS = ("none", "random-crop", "saliency-crop")
BUNDLED_PHOTO_BUDGETS = ("0.25/255", "1/255", "2/255")


@use_default_autograd_mode()
def audit(
    data: Data = None,
    model: ModelSpec = DEFAULT_MODEL,
    *,
    foveations: str | Foveation | Sequence[str | Foveation] | None = None,
    defences: Mapping[str, str | Model] | None = None,
    attacks: Attacks | None = None,
    eps: Budgets | None = None,
    norm: Norm = "linf",
    patch: Budgets | None = None,
    top_k: int = 1,
    reject: int | None = None,
    effort: str = "standard",
    out: str | Path | None = None,
    scoring_draws: int = DEFAULT_SCORING_SAMPLES,
    minimal: bool = True,
    save_examples: bool = False,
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
    interim: InterimCallback | None = None,
) -> Audit:
    """Measure each defence's clean and adversarial accuracy on `data`, and write a report.

    Calling again resumes. With more images, budgets or defences it computes only what is new.

    Args:
        data: A path, arrays or a data set, as `Dataset.open` takes; by default the bundled photos.
        model: A name or path for `load_model`, or a callable from NCHW images in [0, 1] to logits.
        foveations: Each is applied to the model's input. By default none, random-crop and
            saliency-crop; or the model's own, if it is a `Foveated` or there are `defences`.
        defences: Defended models by name, or a `module:function` that builds one from `model`.
        attacks: Custom attacks, which join the adaptive attacker's worst case.
        eps: One or more budgets on the [0, 1] pixel scale, as numbers or text such as "4/255".
        norm: "linf", "l2" or a `Threat`.
        patch: The side in pixels of a square of any content, in place of `eps` and `norm`. Images
            are then resized to the network's input, unless `size` is set.
        top_k: An image is correct if its label is among this many top classes.
        reject: The index of the class by which a model abstains, which is no attack success.
        effort: The adaptive attack's strength: "quick", "standard" or "thorough".
        out: The run directory. By default it is named by a hash of the settings.
        scoring_draws: The samples of a random model on which each example is scored.
        minimal: Whether to include Luo et al.'s minimal attack.
        save_examples: Store every example losslessly in the run directory; see `Audit.examples`.
        limit: Use a seeded sample of this many images.
        first: Use this many images, in the data's standard order.
        size: First resize and crop the images to this side in pixels, as published benchmarks do.
        input_size: The network's input side or (height, width), if it cannot be inferred.
        seed: Determines the choice of images, and all randomness of the models and attacks.
        longest_side: Reduce larger photos to this many pixels.
        box_frame: Whether boxes refer to the "stored" or "upright" photo, if EXIF rotates it.
        file_column: The column of a label file that holds file names, if it is not recognised.
        label_column: The column that holds labels, if it is not recognised.
        restrict_classes: Predict only among the classes in the data, which is an easier task.
        allow_chance: Continue even if clean accuracy suggests that the labels are wrong.
        batch_size: Images in a forward pass. By default it suits the model and the device.
        progress: Called with (task, completed, total).
        interim: Called with the audit of the images completed so far, periodically and on Ctrl-C.

    Returns:
        The results of everything in the run directory, including earlier calls.

    Raises:
        FoveateError: If an argument, the data or a model is invalid, or `out` holds another run.
    """
    options = RunOptions.from_arguments(locals())
    norm, eps = resolve_patch_option(norm, eps, patch)
    if data is None and eps is None and norm == "linf":
        eps = BUNDLED_PHOTO_BUDGETS
    threat, custom_attacks = create_threat(norm), resolve_attacks(attacks)
    check_not_l1(threat)
    check_scoring_settings(top_k, scoring_draws)
    budgets, protocol_name = parse_budgets(eps, threat), protocol.get_protocol_name(effort)
    defences = {} if defences is None else defences
    require(isinstance(defences, Mapping), 'defences must be a mapping, such as {"jpeg": model}.')
    foveations = [foveations] if isinstance(foveations, str | Foveation) else foveations or ()
    requested = list(map(parse_foveation, foveations))

    dataset = options.open_dataset(data)
    loaded = resolve_model(model, dataset, input_size, size)
    check_not_per_image(eps, len(dataset))
    audited = _select_foveations(requested, loaded, bool(defences))
    boxes_needed_by = _format_foveations_needing_boxes(audited, defences)
    is_patch = protocol.is_patch_threat(threat)
    run = prepare_run(dataset, loaded, options, top_k, boxes_needed_by, resize_to_input=is_patch)
    context = AuditContext(
        **vars(run),
        runners=_create_runners(run.model, audited, defences),
        threat=threat,
        budgets=budgets,
        top_k=top_k,
        reject=reject,
        effort=effort,
        scoring_samples=scoring_draws,
        includes_minimal=minimal and not is_patch,
        saves_examples=save_examples,
        custom_attacks=custom_attacks,
        custom_defence_names=set(defences),
        has_custom_threat=not isinstance(norm, str),
    )
    _check_class_counts(context.runners, run.model.runner.class_count, reject)

    with open_audit_directory(context, out) as run_directory:
        run_jobs = partial(run_missing_jobs, context, run_directory, progress)
        result = run_and_report(run_directory, run_jobs, Audit, interim)
    is_default = not (requested or defences) and loaded.foveated is None
    request = AuditRequest(list(context.runners), budgets, protocol_name, is_default)
    return replace(result, request=request)


def _select_foveations(
    requested: list[Foveation], model: LoadedModel, has_defences: bool
) -> list[Foveation]:
    """Apply the defaults. With defences, add the undefended model, which is their baseline."""
    if has_defences or model.foveated is not None:
        foveations = requested or [model.foveation]
    else:
        foveations = requested or list(map(parse_foveation, DEFAULT_FOVEATIONS))
    return list(dict.fromkeys([CenterCrop(), *foveations] if has_defences else foveations))


def _format_foveations_needing_boxes(
    foveations: list[Foveation], defences: Mapping[str, str | Model]
) -> str:
    inner = [model.foveation for model in defences.values() if isinstance(model, Foveated)]
    return ", ".join(str(foveation) for foveation in foveations + inner if foveation.needs_boxes)


def _create_runners(
    model: ModelUnderTest, foveations: list[Foveation], defences: Mapping[str, str | Model]
) -> dict[str, Runner]:
    names = [*map(str, foveations), *defences]
    for name in names:
        is_text = isinstance(name, str) and name.strip()
        require(is_text, f"A defence's name must be non-empty text, got {name!r}.")
        require(names.count(name) == 1, f"Two defences are named {name!r}. Rename one.")
    runners = {str(foveation): model.create_runner(foveation) for foveation in foveations}
    for name, defence in defences.items():
        try:
            runners[name] = model.create_defence_runner(defence)
        except FoveateError as error:
            raise FoveateError(f"The defence {name!r}: {error}") from error
    return runners


def _check_class_counts(runners: Mapping[str, Runner], expected: int, reject: int | None) -> None:
    """Require each defence to have `expected` classes, or one more that is the `reject` class."""
    advice = f" If the last is a reject class, pass {spell_option(f'--reject {expected}')}."
    for name, runner in runners.items():
        has_extra_class = runner.class_count == expected + 1
        require(
            runner.class_count == expected or (has_extra_class and reject == expected),
            f"The defence {name!r} has {runner.class_count} classes, and the model {expected}."
            + (advice if has_extra_class else ""),
        )
    require_range("--reject", reject, 0, max(runner.class_count for runner in runners.values()) - 1)
