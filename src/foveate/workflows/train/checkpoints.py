"""Saving a training run's checkpoints, and resuming from them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
import safetensors.torch

from foveate.core.errors import require
from foveate.foveations import parse_foveation
from foveate.models.checkpoint import CHECKPOINT_FILENAME, Checkpoint
from foveate.models.serialization.state_dicts import read_state_dicts
from foveate.runs.code_records import verify_code
from foveate.runs.directory import RunDirectory
from foveate.workflows.train.config import TrainingConfig
from foveate.workflows.train.trainer import Trainer


def prepare_resume(
    initial: Checkpoint, config: TrainingConfig, keep: Sequence[int], run: RunDirectory
) -> None:
    """Check that `run` can continue, and extend its `epochs` and `keep` settings.

    When a finished run is extended, its last epoch is added to `keep`.
    """
    stored_epochs, stored_keep = run.settings["epochs"], run.settings["keep"]
    is_extended = config.epochs > stored_epochs
    run.require_settings(
        config.epochs == stored_epochs or (is_extended and config.schedule == "paper"),
        f"different epochs, {stored_epochs}" + ", on which a cosine schedule depends" * is_extended,
    )
    is_recorded, path = run.files.is_recorded(CHECKPOINT_FILENAME), run.path / CHECKPOINT_FILENAME
    if is_recorded:
        _require_unmodified(run, CHECKPOINT_FILENAME)
    stored = Checkpoint.from_path(path) if path.exists() else None
    run.require_settings(not stored or stored.classes == initial.classes, "different class names")
    verify_code(run, {"foveation": parse_foveation(initial.architecture.foveation)})

    last_epoch = len(stored.history) if stored else 0
    for epoch in sorted(set(keep) - set(stored_keep)):
        is_available = epoch >= last_epoch
        run.require_settings(is_available, f"different keep, and no longer has epoch {epoch}")
    keep = [*keep, *stored_keep]
    if is_extended and last_epoch == stored_epochs:
        keep.append(last_epoch)
    for epoch in keep:
        if epoch > last_epoch or (epoch == last_epoch and epoch not in stored_keep):
            _require_unmodified(run, get_epoch_filename(epoch))
    has_epochs_left = last_epoch < config.epochs
    if has_epochs_left and run.files.is_recorded(_get_momentum_filename(last_epoch)):
        _require_unmodified(run, _get_momentum_filename(last_epoch))

    epoch_filename = get_epoch_filename(last_epoch)
    if stored and last_epoch in keep and not (run.path / epoch_filename).exists():
        run.files.write(epoch_filename, replace(stored, momentum={}).to_bytes())
    if stored and has_epochs_left and not is_recorded:
        # Run formats 1 and 2 cannot show that the checkpoint is unedited, so keep a copy of it.
        content = path.read_bytes()
        run.files.write(f"resumed-from-{epoch_filename}", content)
        run.files.write(CHECKPOINT_FILENAME, content)
        _write_history(run, stored)
    run.settings.update(epochs=config.epochs, keep=sorted(set(keep)))


def read_checkpoint(directory: Path) -> Checkpoint:
    """Return the latest checkpoint with its momentum, which early releases dropped at the end."""
    checkpoint = Checkpoint.from_path(directory)
    if (path := directory / _get_momentum_filename(len(checkpoint.history))).exists():
        return replace(checkpoint, momentum=dict(read_state_dicts(path)[""]))
    return checkpoint


def save_epoch(checkpoint: Checkpoint, trainer: Trainer, run: RunDirectory) -> None:
    """Write an epoch's files. The resume checkpoint is written last, so it implies the others."""
    epoch = len(checkpoint.history)
    checkpoint = replace(checkpoint, weights=trainer.classifier.state_dict(), momentum={})
    if epoch in run.settings["keep"]:
        _write_checkpoint(run, get_epoch_filename(epoch), checkpoint.to_bytes())
    _write_history(run, checkpoint)
    if epoch < trainer.config.epochs:
        checkpoint = replace(checkpoint, momentum=trainer.momentum)
    elif trainer.config.schedule == "paper":  # extendable: store momentum outside the final model
        momentum = {name: value.contiguous() for name, value in trainer.momentum.items()}
        _write_checkpoint(run, _get_momentum_filename(epoch), safetensors.torch.save(momentum))
    _write_checkpoint(run, CHECKPOINT_FILENAME, checkpoint.to_bytes())
    run.files.remove(_get_momentum_filename(epoch - 1))


def get_epoch_filename(epoch: int) -> str:
    return f"epoch-{epoch:03}.safetensors"


def _get_momentum_filename(epoch: int) -> str:
    return f"momentum-{epoch:03}.safetensors"


def _require_unmodified(run: RunDirectory, name: str) -> None:
    run.require_settings(
        run.files.is_replaceable(name),
        f"a file {name} that is not as the run wrote it, and that must first be restored or moved",
    )


def _write_history(run: RunDirectory, checkpoint: Checkpoint) -> None:
    run.files.write("history.csv", pd.DataFrame(checkpoint.history).to_csv(index=False))


def _write_checkpoint(run: RunDirectory, name: str, content: bytes) -> None:
    """Raise FoveateError if a user's file occupies `name`, since loading reads that path."""
    path = run.files.write(name, content)
    require(
        path.name == name,
        f"{run.path / name} was changed during training and was not overwritten. This epoch was "
        f"saved as {path}. Move the changed file and run the command again.",
    )
