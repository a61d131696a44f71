"""An audit's three attackers against each defence, for one chunk of images.

The minimal and oblivious attackers attack the undefended model, and their examples are transferred
to each defence. The adaptive attacker attacks the defence itself.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import pandas as pd
import torch

from foveate.attacks.base import Attack
from foveate.attacks.ensemble import protocol
from foveate.attacks.ensemble.run import EnsembleRun
from foveate.attacks.lbfgs import LBFGS
from foveate.data.batch import Batch
from foveate.data.chunks import Chunk
from foveate.evaluation.goal import Goal
from foveate.evaluation.judge import Judge
from foveate.evaluation.result import Result, Status
from foveate.execution.runner import Runner
from foveate.foveations import Foveated
from foveate.report.run_report import STORED_EXAMPLE_COUNT
from foveate.report.thumbnails import amplify_perturbation, encode_thumbnail
from foveate.results.saved_examples import save_example
from foveate.runs.directory import RunDirectory
from foveate.runs.stages import ChunkResults, Tables
from foveate.threats import L1, AnyPatch, Ball, Linf, Threat
from foveate.workflows.preparation import RunContext

# Results on the undefended model, by attacker and budget. The minimal attacker's budget is None.
Transfers = dict[tuple[str, float | None], Result]
# By image name and defence, the smallest budget at which an attack is confirmed to succeed.
FooledBudgets = Mapping[tuple[str, str], float]


@dataclass(frozen=True)
class Job:
    """The missing results of one defence on an image. Its repr is hashed into stage names."""

    defence: str
    budgets: tuple[float, ...]
    is_first: bool  # the clean and minimal rows are missing too; always true for a retry


@dataclass(frozen=True, kw_only=True)
class AuditContext(RunContext):
    """A run's model and data, with the validated defences and attacker settings of an audit."""

    runners: Mapping[str, Runner]  # by defence name
    threat: Threat
    budgets: list[float]  # of this call; the run directory may hold more
    top_k: int
    reject: int | None
    effort: str
    scoring_samples: int
    includes_minimal: bool
    saves_examples: bool
    custom_attacks: Mapping[str, Attack]
    custom_defence_names: Collection[str]
    has_custom_threat: bool

    @property
    def custom_code(self) -> Mapping[str, object]:
        """The user's attacks and threat, as `verify_code` takes them."""
        code = {f"attack {name!r}": attack for name, attack in self.custom_attacks.items()}
        return code | {"threat": self.threat} if self.has_custom_threat else code


class Attackers:
    def __init__(self, context: AuditContext, run_directory: RunDirectory, chunk: Chunk) -> None:
        self.context, self.run_directory, self.names = context, run_directory, chunk.names
        self.images, self.labels = context.unpack_chunk(chunk, context.reject)

    def run_attempt(
        self, attempt: int, jobs: Sequence[Job], fooled_budgets: FooledBudgets
    ) -> ChunkResults:
        """Yield the rows of `jobs`: every attacker's in attempt 1, and later only the adaptive."""
        # Rough relative costs, for the progress bar. The attacks on the undefended model cost 2.
        runners = [self.context.runners[job.defence] for job in jobs]
        costs = [runner.is_random * 2 * runner.view_count + 0.5 for runner in runners]
        fractions = (cost / (2 + sum(costs)) for cost in accumulate(costs, initial=2.0))
        transfers = self._attack_undefended(jobs)
        yield next(fractions), {}
        for job, runner, fraction in zip(jobs, runners, fractions, strict=True):
            rows = list(self._score_transfers(job, transfers)) if attempt == 1 else []
            judge = self._create_judge(runner, self.context.threat, self.context.scoring_samples)
            for tables in self._run_adaptive(job, judge, attempt, transfers, fooled_budgets):
                yield fraction, tables
            if attempt == 1:
                examples = [
                    self._create_example_row(job, judge, index)
                    for index, name in enumerate(self.names)
                    if job.is_first and name in self.context.dataset.names[:STORED_EXAMPLE_COUNT]
                ]
                yield fraction, {"results": pd.concat(rows), "examples": pd.DataFrame(examples)}

    def _attack_undefended(self, jobs: Sequence[Job]) -> Transfers:
        def run_attack(attack: Attack, threat: Threat) -> Result:
            attack.run(judge := self._create_judge(self.context.model.runner, threat, 1))
            return judge.verdict()

        transfers: Transfers = {}
        if self.context.includes_minimal and any(job.is_first for job in jobs):
            transfers["minimal", None] = run_attack(LBFGS(), L1())
        oblivious = protocol.create_oblivious_attack(self.context.threat)
        for eps in sorted({eps for job in jobs for eps in job.budgets}):
            transfers["oblivious", eps] = run_attack(oblivious, self.context.threat.at(eps))
        return transfers

    def _score_transfers(self, job: Job, transfers: Transfers) -> Iterator[pd.DataFrame]:
        """Yield the clean, minimal and oblivious rows that `job` lacks."""
        runner, ball = self.context.runners[job.defence], self.context.threat.ball
        if job.is_first:
            judge = self._create_judge(runner, ball.at(None), self.context.scoring_samples)
            yield self._create_rows(job, "clean", judge, judge.score(self.images.pixels))
        # These rows are only for contrast, and most of their error is from the choice of images.
        sample_count = math.ceil(self.context.scoring_samples / 2)
        for (attacker, eps), undefended in transfers.items():
            if job.is_first if eps is None else eps in job.budgets:
                judge = self._create_judge(runner, ball.at(eps), sample_count)
                result = _mark_failures(judge.score(undefended.images.pixels), undefended, attacker)
                yield self._create_rows(job, attacker, judge, result)

    def _run_adaptive(
        self, job: Job, judge: Judge, attempt: int, transfers: Transfers, fooled: FooledBudgets
    ) -> Iterator[Tables]:
        """Run the ensemble and the custom attacks at each budget of `job`, in ascending order."""
        effort = protocol.get_effort_schedule(self.context.effort)[attempt - 1]
        max_eps = self.run_directory.settings["eps"][-1]
        fooled_eps = [fooled.get((name, job.defence), math.inf) for name in self.names]
        fooled_by = [""] * len(self.names)
        for eps in judge.sweep(job.budgets):
            judge.dismiss((torch.tensor(fooled_eps) < eps).nonzero()[:, 0])
            ensemble = EnsembleRun(judge, effort, attempt)
            candidates = [
                result.images.pixels
                for (_, budget), result in transfers.items()
                if budget in (None, eps)
            ]
            ensemble.run_attacks(candidates, check_unbounded=eps == max_eps)
            for attack_name, attack in self.context.custom_attacks.items():
                with ensemble.record_stage(f"yours: {attack_name}", judge.survivors()) as is_fooled:
                    attack.run(judge)
                for index in is_fooled.nonzero()[:, 0].tolist():
                    fooled_by[index] = attack_name
            rows = self._create_rows(job, "adaptive", judge, judge.verdict())
            stages = pd.DataFrame(ensemble.stage_statistics).rename_axis("place").reset_index()
            yield {
                "results": rows.assign(
                    effort=attempt,
                    strength=judge.ruling().sort_key.tolist(),
                    settled=judge.ruling().is_confirmed.tolist(),
                    signs=ensemble.format_flags(),
                    broken_by=list(fooled_by),
                ),
                "stages": stages.assign(foveation=job.defence, eps=eps, effort=attempt),
            }

    def _create_rows(self, job: Job, attacker: str, judge: Judge, result: Result) -> pd.DataFrame:
        """Return a row of `results` for each image, and save its example if that is requested."""
        eps = judge.threat.ball.eps
        columns = {
            "file": self.names,
            "label": judge.goal.labels.tolist(),
            "foveation": job.defence,
            "attacker": attacker,
            "eps": math.nan if eps is None else eps,
            "top_k": judge.goal.top_k,
            "accuracy": result.accuracy.cpu().double().round(decimals=6).tolist(),
            "margin": result.margins.tolist(),
            "prediction": result.predictions.tolist(),
            "norm": result.norms.tolist(),
            "status": list(map(str, result.status)),
            "draws": judge.scoring_draws,
        }
        if self.context.saves_examples:
            examples = map(result.images.get_image, range(len(self.names)))
            columns["example"] = list(map(partial(save_example, self.run_directory.path), examples))
        return pd.DataFrame(columns)

    def _create_example_row(self, job: Job, judge: Judge, index: int) -> dict[str, object]:
        """Return the report's thumbnails and captions for the adversarial example `index`."""
        runner, clean = judge.runner, judge.source[index].seeded(judge.seed, "judge", 0)
        attacked = clean.with_pixels(judge.examples(judge.everyone()[[index]]))
        classes, boxes = self.context.model.classes, None
        if isinstance(runner.model, Foveated):
            with torch.no_grad(), runner.run_eagerly(), runner.randomness.use_image_keys(attacked):
                boxes = runner.model.draw(attacked.copied()).boxes[0]

        def format_prediction(image: Batch) -> str:
            probability, prediction = runner.logits(image)[0].softmax(0).max(0)
            class_name = classes.get_name(int(prediction), judge.goal.reject)
            return f"{class_name} ({float(probability):.0%})"

        perturbation = attacked.get_image(0) - clean.get_image(0)
        return {
            "file": self.names[index],
            "label": classes.get_name(int(judge.goal.labels[index])),
            "foveation": job.defence,
            "norm": _format_norm(float(judge.norms()[index]), judge.threat.ball),
            "clean": encode_thumbnail(clean.get_image(0)),
            "perturbation": encode_thumbnail(amplify_perturbation(perturbation)),
            "attacked": encode_thumbnail(attacked.get_image(0), boxes),
            "clean_answer": format_prediction(clean),
            "attacked_answer": format_prediction(attacked),
        }

    def _create_judge(self, runner: Runner, threat: Threat, sample_count: int) -> Judge:
        # The reject class may exist only in a defence, and not in the undefended model.
        reject = self.context.reject if self.context.reject != runner.class_count else None
        goal = Goal(self.labels, self.context.top_k, reject=reject).check_classes(
            runner.class_count
        )
        return Judge(runner, self.images, goal, threat, self.context.options.seed, sample_count)


def _mark_failures(result: Result, undefended: Result, attacker: str) -> Result:
    """Mark the images whose attack failed on the undefended model, where transfer shows nothing."""

    def merge_status(status: Status, undefended_status: Status) -> Status:
        if attacker == "minimal" and undefended_status not in (Status.FOOLED, Status.ALREADY_WRONG):
            return Status.NO_EXAMPLE
        if status == Status.SURVIVED and undefended_status == Status.NO_GRADIENT:
            return Status.NO_GRADIENT
        return status

    statuses = list(map(merge_status, result.status, undefended.status))
    is_missing = result.fooled.new_tensor([status == Status.NO_EXAMPLE for status in statuses])
    accuracy = result.accuracy.masked_fill(is_missing, math.nan)
    return replace(result, status=statuses, accuracy=accuracy)


def _format_norm(norm: float, ball: Ball) -> str:
    if isinstance(ball, AnyPatch):
        return f"{norm:g} px"
    return f"{255 * norm:.2g}/255" if isinstance(ball, Linf) else f"{norm:.2g}"
