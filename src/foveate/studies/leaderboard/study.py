"""`foveate leaderboard`: train, audit and time every entry with the same settings."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from foveate.attacks.ensemble.protocol import get_protocol_name
from foveate.core.devices import get_device
from foveate.core.errors import require_positive
from foveate.core.precision import use_default_autograd_mode
from foveate.data.base import Data
from foveate.execution.runner import Runner
from foveate.models.architecture import Architecture
from foveate.models.loading import load_model
from foveate.runs import distributed
from foveate.runs.code_records import verify_code
from foveate.runs.directory import RunDirectory
from foveate.runs.stages import ProgressCallback, ignore_progress
from foveate.studies.leaderboard.entries import (
    ADVERSARIAL_TRAINING,
    CONTROL,
    EntrySettings,
    Network,
    list_networks,
)
from foveate.studies.leaderboard.report import write_leaderboard_report
from foveate.threats.budgets import Budget
from foveate.workflows.audit.audit import audit
from foveate.workflows.train.config import (
    SMALL_PRESET,
    TrainingConfig,
    parse_settings,
    select_settings,
)
from foveate.workflows.train.datasets import (
    CachedDataset,
    DataSplit,
    hold_out_validation,
    split_data,
)
from foveate.workflows.train.train import train

BUDGETS = (0.005, 0.01, 4 / 255)
_MONITORED_IMAGE_COUNT = 64  # validation images for each epoch's log


def leaderboard(
    data: Data,
    *,
    out: str | Path,
    search: bool = False,
    entries: Sequence[EntrySettings] | None = None,
    limit: int | None = None,
    model: str | None = None,
    width: float | None = None,
    input_size: int | None = None,
    texture: str | None = None,
    texture_layer: str | None = None,
    texture_scale: float | None = None,
    texture_strength: float | None = None,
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
    device: str = "auto",
    progress: ProgressCallback = ignore_progress,
) -> Path:
    """Train one network for each entry and control, audit them all, and rank them.

    The arguments from `model` onwards are those of `train`. They apply to every network, and
    default to its preset `small`.

    Args:
        data: Labelled images, as for `train`.
        out: The run directory. Calling again resumes, and can add entries.
        search: Select among candidates without reading the validation images: hold out a tenth
            of the training images, use one budget, and skip adversarial training.
        entries: For each entry, its settings of `train`, such as `{"foveation": "retinal"}`; by
            default, the built-in foveations, or the built-in candidates for a search.
        limit: The number of images to attack; by default 500, or 200 for a search.

    Returns:
        The path of the HTML report.

    Raises:
        FoveateError: If an entry, a setting or `data` is invalid, or `out` holds another run.
    """
    training_settings = SMALL_PRESET | select_settings(locals(), Architecture, TrainingConfig)
    require_positive("--limit", limit)
    networks = {network.directory_name: network for network in list_networks(entries, search)}
    for network in networks.values():
        parse_settings(training_settings | network.settings)  # validate before any training
    split = split_data(data)
    if search:
        split = DataSplit(*map(CachedDataset, hold_out_validation(split.training.dataset)))
    limit = (200 if search else 500) if limit is None else limit
    budgets = BUDGETS[:1] if search else BUDGETS
    validation = split.validation.dataset
    monitored = CachedDataset(validation.sample(_MONITORED_IMAGE_COUNT))
    evaluator = _Evaluator(split, monitored, training_settings, budgets, limit, device)
    settings = {
        "search": search,
        "training": training_settings,
        "adversarial": ADVERSARIAL_TRAINING,
        "eps": budgets,
        "protocol": get_protocol_name("standard"),
        **split.get_settings(),
        "images": [len(split.training.dataset), len(validation), len(validation.sample(limit))],
    }
    foveations = [network.foveation for network in networks.values()]
    components = {f"foveation {str(foveation)!r}": foveation for foveation in foveations}
    verify = partial(verify_code, components=components)
    with (
        use_default_autograd_mode(),
        RunDirectory.open(out, "leaderboard", settings, update=verify) as run,
    ):
        for name in run.claim_tasks("networks", networks, progress):
            path = run.path / "networks" / name
            with distributed.disable_distribution():
                tables = evaluator.train_and_audit(networks[name], path, progress)
            run.add_part("networks", [name], tables)
        distributed.barrier()  # so that no other process works during the timing
        if distributed.get_rank() == 0:
            evaluator.measure_inference_times(run, list(networks.values()))
            write_leaderboard_report(run)
    return RunDirectory(out).locate_report()


@dataclass(frozen=True)
class _Evaluator:
    """Trains, audits and times networks with the data and settings that all of them share."""

    split: DataSplit
    monitored: CachedDataset
    training_settings: dict[str, Any]
    budgets: Sequence[float]
    limit: int
    device: str

    def train_and_audit(
        self, network: Network, out: Path, progress: ProgressCallback
    ) -> dict[str, pd.DataFrame]:
        training = train(
            DataSplit(self.split.training, self.monitored),
            out=out / "training",
            device=self.device,
            progress=progress,
            **self.training_settings | network.settings,
        )
        model = load_model(training.folder, device=self.device)
        result = audit(
            self.split.validation.dataset,
            model,
            foveations=[network.foveation],
            eps=self.budgets,
            limit=self.limit,
            size=model.framing.size[0],
            allow_chance=True,  # a network that failed to learn is a valid result
            out=out / "audit",
            progress=progress,
        )
        attacked = result.results.query("attacker in ('adaptive', 'oblivious')")
        failed_checks = " ".join(result.checks(str(network.foveation))[1])
        columns = {"entry": network.label, "control": network.is_control}
        columns |= {"adversarial": network.adversarial, "seed": network.seed}
        validation_problems = self.split.validation.decode_images(model.framing).problems
        return {
            "clean": self._measure_clean_accuracy(model).assign(**columns),
            "attacked": attacked[["file", "attacker", "eps", "accuracy"]].assign(
                failed_checks=failed_checks, **columns
            ),
            "problems": pd.DataFrame([*training.problems, *map(vars, validation_problems)]),
        }

    def _measure_clean_accuracy(self, model: Any) -> pd.DataFrame:
        """Classify every validation image, since entries differ by only a few points."""
        validation, device = self.split.validation.decode_images(model.framing), get_device(model)
        runner = Runner(model, validation.get_batch(torch.arange(1), device)[0])
        correct = []
        for indices in torch.arange(len(validation)).split(runner.batch_size):
            images, labels = validation.get_batch(indices, device)
            correct += (runner.logits(images.seeded(0, "clean")).argmax(1) == labels).tolist()
        return pd.DataFrame({"file": validation.ids.tolist(), "accuracy": correct})

    @torch.no_grad()
    def measure_inference_times(self, run: RunDirectory, networks: list[Network]) -> None:
        """Store each entry's time for a batch divided by the control's, measured alternately."""

        def load_network(network: Network) -> Any:
            path = run.path / "networks" / network.directory_name / "training"
            return load_model(path, device=self.device)

        control = load_network(Network(CONTROL))
        decoded = self.monitored.decode_images(control.framing)
        images, _ = decoded.get_batch(torch.arange(min(16, len(decoded))), get_device(control))

        def time_batch(model: nn.Module) -> float:
            start = time.perf_counter()
            model(images).cpu()  # synchronises with a GPU
            return time.perf_counter() - start

        for network in networks:
            is_standard = not network.adversarial and network.seed == 0
            if is_standard and network.directory_name not in run.get_completed("costs"):
                model = load_network(network)
                _warm_up, *ratios = (time_batch(model) / time_batch(control) for _ in range(16))
                costs = pd.DataFrame({"entry": network.label, "ratio": ratios})
                run.add_part("costs", [network.directory_name], {"costs": costs})
