"""`foveate reproduce texture`: train each variant with several seeds, and attack each network."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveate.attacks.base import Attack
from foveate.attacks.curve import accuracy_curve
from foveate.attacks.ensemble.adaptive import Adaptive
from foveate.attacks.ensemble.protocol import get_protocol_name
from foveate.attacks.pgd import PGD
from foveate.core.devices import resolve_device
from foveate.core.errors import require_choice, require_positive
from foveate.core.precision import use_default_autograd_mode
from foveate.data.base import Data
from foveate.data.batch import Batch
from foveate.evaluation.inputs import score
from foveate.evaluation.judge import Judge
from foveate.evaluation.result import Result
from foveate.execution.runner import Runner
from foveate.models.architecture import TEXTURE_VARIANTS
from foveate.models.loading import load_model
from foveate.report.thumbnails import encode_thumbnail
from foveate.runs import distributed
from foveate.runs.directory import RunDirectory
from foveate.runs.stages import ProgressCallback, ignore_progress
from foveate.studies.texture.report import write_texture_report
from foveate.workflows.train.config import select_settings
from foveate.workflows.train.datasets import DataSplit, split_data
from foveate.workflows.train.train import train

BUDGETS = (0.001, 0.005, 0.01, 0.05)


@dataclass(frozen=True)
class StudyConfig:
    """The size of the study. `reproduce_texture` describes each field."""

    width: float
    input_size: int
    attacked_epochs: tuple[int, ...]
    similarity_epoch: int
    limit: int | None
    validation_limit: int
    seeds: int


PRESETS = {
    "paper": StudyConfig(1, 256, (10, 20, 30), 10, None, 2000, 10),
    "small": StudyConfig(0.25, 128, (5, 10, 20), 10, 4000, 500, 3),
}


def reproduce_texture(
    data: Data,
    *,
    out: str | Path,
    preset: str = "small",
    variants: Sequence[str] | None = None,
    width: float | None = None,
    input_size: int | None = None,
    attacked_epochs: tuple[int, ...] | None = None,
    similarity_epoch: int | None = None,
    limit: int | None = None,
    validation_limit: int | None = None,
    seeds: int | None = None,
    device: str = "auto",
    progress: ProgressCallback = ignore_progress,
) -> Path:
    """Run the study of Gant et al. (2021) with their attack and the adaptive one.

    A setting left as None takes the preset's value, shown below as (small; paper).

    Args:
        data: Labelled images, as for `train`.
        out: The run directory. Calling again resumes, and can add variants and seeds.
        preset: `small` or `paper`.
        variants: Any of `control`, `ftt`, `random` and `fixed`; by default, all.
        width: The multiplier of VGG-11's channel counts (0.25; 1).
        input_size: The image side in pixels (128; 256).
        attacked_epochs: The epochs to attack; training ends at the last (5, 10, 20; 10, 20, 30).
        similarity_epoch: The epoch at which class features are compared (10; 10).
        limit: The maximum number of training images (4,000; all).
        validation_limit: The maximum number of attacked validation images (500; 2,000).
        seeds: The number of networks of each variant (3; 10).
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        progress: Called with a task's name, its completed work and its total.

    Returns:
        The path of the HTML report.

    Raises:
        FoveateError: If an argument or `data` is invalid, or `out` holds another run.
    """
    overrides = select_settings(locals(), StudyConfig)
    require_choice("--preset", preset, PRESETS)
    require_positive("--seeds", seeds)
    for variant in variants or ():
        require_choice("--variant", variant, ["control", *TEXTURE_VARIANTS])
    variants = ["none" if name == "control" else name for name in variants or TEXTURE_VARIANTS]
    config = replace(PRESETS[preset], **overrides)
    split = split_data(data, config.limit, config.validation_limit)
    settings = asdict(config) | split.get_settings()
    settings["images"] = [len(subset.dataset) for subset in split]
    settings["protocol"] = get_protocol_name("standard")
    del settings["seeds"]  # so that a resumed run can add seeds
    networks = {
        f"{variant}-{seed}": (variant, seed)
        for variant, seed in product(variants, range(config.seeds))
    }
    with use_default_autograd_mode(), RunDirectory.open(out, "texture", settings) as run:
        for name in run.claim_tasks("runs", networks, progress):
            variant, seed = networks[name]
            path = run.path / "networks" / name
            with distributed.disable_distribution():
                tables = _train_and_attack(split, path, variant, seed, config, device, progress)
            tables = {key: rows.assign(variant=variant, seed=seed) for key, rows in tables.items()}
            run.add_part("runs", [name], tables)
        distributed.barrier()
        if distributed.get_rank() == 0:
            write_texture_report(run)
    return RunDirectory(out).locate_report()


def _train_and_attack(
    split: DataSplit,
    out: Path,
    variant: str,
    seed: int,
    config: StudyConfig,
    device: str,
    progress: ProgressCallback,
) -> dict[str, pd.DataFrame]:
    """Return the tables of one network. Only seed 0 has class features and an example."""
    training = train(
        split,
        out=out,
        texture=variant,
        width=config.width,
        input_size=config.input_size,
        epochs=max(config.attacked_epochs),
        keep=[*config.attacked_epochs, config.similarity_epoch],
        seed=seed,
        device=device,
        progress=lambda task, done, total: progress(f"{out.name}: {task}", done, total),
    )
    model = load_model(training.get_checkpoint_path(config.similarity_epoch), device=device)
    validation = split.validation.decode_images(model.framing)
    images, labels = validation.get_batch(torch.arange(len(validation)), resolve_device(device))
    tables = {"history": training.history, "problems": pd.DataFrame(training.problems)}
    if seed == 0:
        classes = split.validation.dataset.classes
        assert classes
        means = _compute_class_means(model, images, labels)
        tables["features"] = means.assign(name=means.label.map(classes.get_name))
        example = create_paper_attack(0.5)(model, images[0], labels[:1]).images
        clean, attacked = (encode_thumbnail(batch.get_image(0)) for batch in (images, example))
        tables["examples"] = pd.DataFrame([{"clean": clean, "attacked": attacked}])
    frames = []
    for epoch in config.attacked_epochs:
        model = load_model(training.get_checkpoint_path(epoch), device=device)
        for attack, eps, result in _run_attacks(model, images, labels):
            columns = {"accuracy": result.accuracy.tolist(), "attack": attack, "eps": eps}
            columns |= {"failed_checks": " ".join(result.failed_checks), "epoch": epoch}
            frames.append(pd.DataFrame(columns))
    return tables | {"attacked": pd.concat(frames)}


def create_paper_attack(eps: float) -> PGD:
    """Return PGD as the paper configured it in Foolbox: a random start, five steps of eps / 5."""
    return PGD(
        eps,
        steps=5,
        step_size=eps / 5,
        momentum=0,
        loss="cross-entropy",
        start="random",
        stop_early=False,
    )


class _PaperAttack(Attack):
    """The paper's attack at the judge's budget, to include in the adaptive worst case."""

    def search(self, judge: Judge, rows: Tensor) -> None:
        create_paper_attack(judge.threat.budget).search(judge, rows)


def _run_attacks(
    model: nn.Module, images: Batch, labels: Tensor
) -> Iterator[tuple[str, float, Result]]:
    """Yield the attack's name, eps and result for both attacks at eps 0 and at `BUDGETS`."""
    runner = Runner(model, images)
    clean = score(runner, images, labels, examples=images)
    yield "paper", 0.0, clean
    yield "adaptive", 0.0, clean
    for eps in BUDGETS:
        yield "paper", eps, create_paper_attack(eps)(runner, images, labels)
    attacks = [Adaptive(), _PaperAttack()]
    for eps, result in accuracy_curve(runner, images, labels, eps=BUDGETS, attacks=attacks).items():
        yield "adaptive", eps, result


def _compute_class_means(model: nn.Module, images: Batch, labels: Tensor) -> pd.DataFrame:
    """Return each class's mean unit feature vector at the input of the classifier head.

    The dot product of two such means is the mean cosine similarity over pairs of images.
    """
    head = next(layer for name, layer in model.named_modules() if name.endswith(".head"))
    feature_batches: list[Tensor] = []
    hook = head.register_forward_pre_hook(
        lambda _, inputs: feature_batches.append(F.normalize(inputs[0].flatten(1)))
    )
    with hook, torch.no_grad():
        for indices in torch.arange(len(images)).split(32):
            model(images[indices].seeded(0, "similarity"))
    features = torch.cat(feature_batches)
    classes, counts = labels.unique(return_counts=True)
    means = [features[labels == label].mean(0).cpu().numpy() for label in classes]
    return pd.DataFrame({"label": classes.tolist(), "images": counts.tolist(), "mean": means})
