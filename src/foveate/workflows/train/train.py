"""`foveate train`: a resumable run from labelled images to checkpoints."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from foveate.core.devices import resolve_device
from foveate.core.errors import require, require_choice, spell_option
from foveate.core.memory import retain_freed_memory
from foveate.core.precision import use_default_autograd_mode
from foveate.data.base import Data
from foveate.foveations import Foveation, parse_foveation
from foveate.models.architecture import Architecture
from foveate.models.checkpoint import CHECKPOINT_FILENAME, Checkpoint
from foveate.report.training_paper import write_training_paper
from foveate.runs import distributed
from foveate.runs.directory import RunDirectory
from foveate.runs.stages import ProgressCallback, ignore_progress
from foveate.threats.budgets import Budget
from foveate.workflows.train import checkpoints
from foveate.workflows.train.config import PRESETS, TrainingConfig, parse_settings, select_settings
from foveate.workflows.train.datasets import DataSplit, DecodedDataset, split_data
from foveate.workflows.train.trainer import Trainer

_METRIC_NAMES = ("train_loss", "train_accuracy", "validation_loss", "validation_accuracy")


@dataclass(frozen=True)
class TrainingResult:
    folder: Path  # the run directory, which `load_model` accepts
    history: pd.DataFrame  # one row per epoch
    problems: list[dict[str, Any]]  # the files that were skipped

    def _repr_html_(self) -> str:
        return str(self.history.to_html(index=False))

    def get_checkpoint_path(self, epoch: int) -> Path:
        if epoch == len(self.history):
            return self.folder / CHECKPOINT_FILENAME
        return self.folder / checkpoints.get_epoch_filename(epoch)


def train(
    data: Data,
    *,
    out: str | Path,
    preset: str = "paper",
    model: str | None = None,
    width: float | None = None,
    input_size: int | None = None,
    texture: str | None = None,
    texture_layer: str | None = None,
    texture_scale: float | None = None,
    texture_strength: float | None = None,
    foveation: str | Foveation | None = None,
    pretrained: bool | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    schedule: str | None = None,
    augment: bool | None = None,
    adversarial_eps: Budget | None = None,
    adversarial_steps: int | None = None,
    agreement: float | None = None,
    sigma: float | None = None,
    seed: int | None = None,
    keep: Sequence[int] = (),
    limit: int | None = None,
    first: int | None = None,
    validation_limit: int | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    device: str | torch.device = "auto",
    progress: ProgressCallback = ignore_progress,
    log: Callable[[dict[str, Any]], object] = lambda row: None,
) -> TrainingResult:
    """Train a classifier with SGD, or resume the run in `out`.

    A setting left as None takes the preset's value, or else the default in parentheses.

    Args:
        data: Labelled images. Without a validation split, 10% are held out.
        out: Run directory for the checkpoints, `history.csv` and `paper/`.
        preset: `paper` (Gant et al.), `small` or `small-foveated`.
        model: `gant-vgg11`, `small-resnet` or a timm name (`gant-vgg11`).
        width: Channel multiplier of a built-in network (1).
        input_size: Side of the network's input in pixels (the network's default).
        texture: Texture transform `ftt`, or its control `random` or `fixed` (`none`).
        texture_layer: Name of the layer that the transform follows. A timm model needs it.
        texture_scale: The `TextureTransform`'s `scale` (0.4).
        texture_strength: The `TextureTransform`'s `strength` (1).
        foveation: Trained with one fixation and validated with all of them (`none`).
        pretrained: Whether to fine-tune timm's weights (False).
        epochs: Total number of epochs (30). Under the `paper` schedule, resuming may raise it.
        batch_size: Images per step, over all processes (16).
        learning_rate: Base learning rate (0.001).
        momentum: SGD momentum (0.9).
        weight_decay: L2 penalty (0.0005).
        schedule: `cosine` has a warm-up; `paper` halves the rate after epochs 15 and 30 (`paper`).
        augment: Whether to apply random crops and horizontal flips (False).
        adversarial_eps: L-infinity budget of PGD adversarial training, in [0, 1] pixel units (0).
        adversarial_steps: PGD steps per batch (3).
        agreement: Weight of the consistency loss between two random samples of an image (0).
        sigma: Standard deviation of Gaussian noise on the source image, for `Smoothed` (0).
        seed: Seed of the initial weights, the data order and all sampling (0).
        keep: Epochs, counted from 1, whose checkpoints are kept in addition to the last.
        limit: Size of a random subset of the training images.
        first: Number of images to read from the start of the training split.
        validation_limit: Size of a random subset of the validation images.
        file_column: Column of a table that holds the images or their file names.
        label_column: Column of a table that holds the labels.
        device: A torch device, or `auto`.
        progress: Called after each step with `"epochs"`, the fractional epoch and the total.
        log: Called with each new row of the history.

    Returns:
        An object with the run directory as `folder`, a `history` data frame of loss and accuracy
            by epoch, and the skipped files as `problems`.

    Raises:
        FoveateError: If a setting is invalid, `out` holds a different run, or training diverges.
    """
    overrides = select_settings(locals(), Architecture, TrainingConfig)
    require_choice("--preset", preset, PRESETS)
    architecture, config = parse_settings(PRESETS[preset] | overrides)
    require(
        all(0 < epoch <= config.epochs for epoch in keep),
        f"{spell_option('--keep')} takes epochs 1 to {config.epochs}, got {list(keep)}.",
    )
    is_part_of_study = isinstance(data, DataSplit)  # a study writes one paper/ for all its runs
    if not isinstance(data, DataSplit):
        data = split_data(data, limit, validation_limit, first, file_column, label_column)
    assert data.training.dataset.classes
    checkpoint = Checkpoint(architecture, data.training.dataset.classes.descriptions, [], {})
    settings = asdict(architecture) | asdict(config) | {"keep": sorted(set(keep))}
    settings["data"] = [data.training.fingerprint, data.validation.fingerprint]
    for name in ("agreement", "sigma"):
        settings[name] = settings[name] or None  # None matches older runs, which lack these keys
    update = partial(checkpoints.prepare_resume, checkpoint, config, keep)
    retain_freed_memory()
    with use_default_autograd_mode():
        network = architecture.create_classifier(checkpoint.classes, config.seed, config.pretrained)
        network.to(resolve_device(device))
        with RunDirectory.open(
            out, "training", settings, extendable_keys=["epochs", "keep"], update=update
        ) as run:
            if distributed.broadcast((run.path / CHECKPOINT_FILENAME).exists()):
                checkpoint = checkpoints.read_checkpoint(run.path)
                network.load_state_dict(checkpoint.weights)
            if len(checkpoint.history) < config.epochs:
                trainer = Trainer(network, parse_foveation(architecture.foveation), config)
                trainer.momentum = checkpoint.momentum
                training, validation = (split.decode_images(network.framing) for split in data)
                if distributed.get_rank() == 0:
                    skipped = pd.DataFrame(map(vars, training.problems + validation.problems))
                    run.add_part("reading", ["all"], {"problems": skipped})
                for epoch in range(len(checkpoint.history), config.epochs):
                    row = _run_epoch(trainer, training, validation, epoch, progress)
                    checkpoint = replace(checkpoint, history=[*checkpoint.history, row])
                    save_epoch = partial(checkpoints.save_epoch, checkpoint, trainer, run)
                    distributed.run_on_rank_zero(save_epoch)
                    log(row)
            if not is_part_of_study:
                distributed.run_on_rank_zero(partial(write_training_paper, run))
            problems = run.read_table("reading", "problems").to_dict("records")
            return TrainingResult(run.path, pd.DataFrame(checkpoint.history), problems)


def _run_epoch(
    trainer: Trainer,
    training: DecodedDataset,
    validation: DecodedDataset,
    epoch: int,
    progress: ProgressCallback,
) -> dict[str, Any]:
    start = time.monotonic()
    metrics = trainer.train_epoch(training, epoch, progress) + trainer.evaluate_dataset(validation)
    weights = trainer.classifier.state_dict().values()
    require(
        all(map(math.isfinite, metrics)) and all(tensor.isfinite().all() for tensor in weights),
        f"Training diverged in epoch {epoch + 1}, which was not saved. Lower "
        f"{spell_option('--learning-rate')}.",
    )
    row = dict(zip(_METRIC_NAMES, metrics, strict=True))
    return {"epoch": epoch + 1, **row, "seconds": round(time.monotonic() - start, 2)}
