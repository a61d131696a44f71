"""Open an audit's run directory, extend it to the requested settings, and compute what it lacks."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pandas as pd

from foveate.attacks.ensemble import protocol
from foveate.core import rng
from foveate.data.batch import Batch
from foveate.data.chunks import Chunk
from foveate.data.dataset import Dataset
from foveate.execution.runner import Runner
from foveate.results.audit import Audit
from foveate.results.stored_rows import read_first_attempts, read_problems, read_retry_attempts
from foveate.runs import distributed
from foveate.runs.code_records import get_component_name, record_final_code, verify_code
from foveate.runs.directory import RunDirectory
from foveate.runs.stages import ChunkResults, ProgressCallback, run_stage
from foveate.workflows.audit.attackers import Attackers, AuditContext, FooledBudgets, Job
from foveate.workflows.fingerprints import verify_fingerprints

Plan = dict[tuple[Job, ...], list[str]]  # image names, grouped by their jobs
_MIN_TIMING_ROUNDS, _MAX_TIMING_ROUNDS, _TIMEOUT_SECONDS_PER_MODEL = 3, 15, 0.5


@contextmanager
def open_audit_directory(context: AuditContext, out: str | Path | None) -> Iterator[RunDirectory]:
    """Start a run in `out`, or add the budgets and defences of `context` to the one there."""
    settings = {
        "foveations": list(context.runners),
        "eps": context.budgets,
        "norm": str(context.threat),
        "top_k": context.top_k,
        "reject": context.reject,
        "protocol": protocol.get_protocol_name(context.effort),
        "scoring_draws": context.scoring_samples,
        "minimal": context.includes_minimal,
        "attacks": {name: repr(attack) for name, attack in context.custom_attacks.items()} or None,
        "save_examples": context.saves_examples or None,
    }
    notes = {
        "fast_path": str(context.model.runner.optimizations),
        "device": context.model.runner.device.type,
        "protocol": protocol.describe_protocol(context.effort),
    }
    all_runners = {"none": context.model.runner, **context.runners}
    models = {get_component_name(name): runner for name, runner in all_runners.items()}

    def update_record(run_directory: RunDirectory) -> None:
        _extend_settings(run_directory, context)
        verify_fingerprints(run_directory, context, all_runners)
        if context.custom_code:
            verify_code(run_directory, context.custom_code)
        _record_latencies(run_directory, all_runners, context.model.probe_images[:1])
        for name, runner in context.runners.items():
            run_directory.record.setdefault("defences", {})[name] = {
                "is_random": runner.is_random,
                "is_custom": name in context.custom_defence_names,
            }

    extendable_keys = "foveations", "eps", "protocol"
    with (
        context.open_run_directory(
            "audit", out, settings, notes, update=update_record, extendable_keys=extendable_keys
        ) as run_directory,
        record_final_code(run_directory, {**models, **context.custom_code}),
    ):
        yield run_directory


def run_missing_jobs(
    context: AuditContext,
    run_directory: RunDirectory,
    progress: ProgressCallback,
    on_stored: Callable[[], None],
) -> None:
    """Compute the missing results. Then retry, with more effort, where a self-check failed.

    Self-checks are evaluated over the whole run, so the outcome does not depend on its chunks.
    """
    if protocol.get_stored_version(run_directory.settings) < protocol.VERSION:
        return
    dataset, runner = context.dataset, context.model.runner
    # Enough images that those which remain for the long attacks still fill a batch.
    chunk_size = max(runner.batch_size, min(3 * runner.batch_size, 32))
    first_chunk_size = max(1, runner.batch_policy.first_chunk_pixels // runner.input_pixels)

    create_plan = partial(_plan_first_attempts, run_directory, dataset, context.runners)
    plan, fooled_budgets = distributed.run_on_rank_zero(create_plan)

    def attack_chunk(attempt: int, jobs: Sequence[Job], chunk: Chunk) -> ChunkResults:
        attackers = Attackers(context, run_directory, chunk)
        return attackers.run_attempt(attempt, jobs, fooled_budgets if attempt == 1 else {})

    for jobs, names in plan.items():
        is_new = sum(job.is_first for job in jobs) == len(run_directory.settings["foveations"])
        run_stage(
            run_directory,
            "audit" if is_new else _get_stage_name("audit", jobs),
            dataset.select_names(names),
            partial(attack_chunk, 1, jobs),
            chunk_size,
            progress,
            task="audit",
            # This gives a resumed run the chunks of an uninterrupted one.
            first_chunk_size=first_chunk_size + len(dataset) - len(names),
            on_stored=on_stored,
        )
    for attempt in range(2, len(protocol.get_effort_schedule(context.effort)) + 1):
        create_retry_plan = partial(_plan_retries, run_directory, context.runners, attempt)
        for jobs, names in distributed.run_on_rank_zero(create_retry_plan).items():
            stage, subset = _get_stage_name(f"harder-{attempt}", jobs), dataset.select_names(names)
            retry = partial(attack_chunk, attempt, jobs)
            run_stage(run_directory, stage, subset, retry, chunk_size, progress, task="retry")


def _extend_settings(run_directory: RunDirectory, context: AuditContext) -> None:
    """Add the defences and budgets of `context` to those stored, or raise SettingsConflict."""
    settings, protocol_name = run_directory.settings, protocol.get_protocol_name(context.effort)
    settings["eps"] = sorted({*settings["eps"], *context.budgets})
    settings["foveations"] = list(dict.fromkeys([*settings["foveations"], *context.runners]))

    def is_complete(defences: Iterable[str]) -> bool:
        return not _plan_first_attempts(run_directory, context.dataset, defences)[0]

    omitted = [name for name in settings["foveations"] if name not in context.runners]
    run_directory.require_settings(
        not omitted or is_complete(omitted),
        f"{', '.join(omitted)} too, which must be passed again to extend or finish the run",
    )
    if (stored_name := protocol.get_stored_protocol(settings)) != protocol_name:
        # A complete run of an older protocol can still return its results.
        is_compatible = protocol.is_compatible_protocol(settings, protocol_name)
        run_directory.require_settings(
            is_compatible and not context.custom_code and is_complete(context.runners),
            f"the attacker {stored_name}, whose results cannot be mixed with those of "
            f"{protocol_name}",
        )


def _record_latencies(
    run_directory: RunDirectory, runners: Mapping[str, Runner], image: Batch
) -> None:
    """If a model is new, record median seconds for `image`. Calls interleave to even out load."""
    if runners.keys() <= (stored := run_directory.record.get("prediction_seconds", {})).keys():
        return
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    deadline = time.perf_counter() + _TIMEOUT_SECONDS_PER_MODEL * len(runners)
    for round_index in range(_MAX_TIMING_ROUNDS):
        if round_index >= _MIN_TIMING_ROUNDS and time.perf_counter() > deadline:
            break
        for name, runner in runners.items():
            seeded_image, start = image.seeded(0, "timing", round_index), time.perf_counter()
            runner.logits(seeded_image).cpu()  # synchronises a GPU
            seconds[name].append(time.perf_counter() - start)
    current = {name: float(f"{statistics.median(values):.3g}") for name, values in seconds.items()}
    scale = current["none"] / stored.get("none", current["none"])  # the machine may differ
    rescaled = {name: scale * value for name, value in stored.items()}
    run_directory.record["prediction_seconds"] = rescaled | current


def _plan_first_attempts(
    run_directory: RunDirectory, dataset: Dataset, defences: Iterable[str]
) -> tuple[Plan, FooledBudgets]:
    stored = read_first_attempts(run_directory)
    skipped = {problem["file"] for problem in read_problems(run_directory) if problem["skipped"]}
    names = [name for name in dataset.names if name not in skipped]
    plan = _find_missing_jobs(dict.fromkeys(defences, names), run_directory.settings["eps"], stored)
    if not len(stored):
        return plan, {}
    return plan, stored[stored.settled].groupby(["file", "foveation"]).eps.min().to_dict()


def _plan_retries(run_directory: RunDirectory, defences: Iterable[str], attempt: int) -> Plan:
    """Plan attempt number `attempt` on the images to retry after a failed self-check."""
    in_doubt = Audit.from_run_directory(run_directory, max_attempts=attempt - 1).in_doubt()
    names_by_defence = {name: sorted(in_doubt[name]) for name in defences if name in in_doubt}
    if len(stored := read_retry_attempts(run_directory)):
        stored = stored[stored.effort == attempt]
    return _find_missing_jobs(names_by_defence, run_directory.settings["eps"], stored)


def _get_stage_name(prefix: str, jobs: Sequence[Job]) -> str:
    """Return a name that is specific to `jobs`, since a stage processes each image only once."""
    return f"{prefix}-{rng.hash_to_key(jobs) % 16**8:08x}"


def _find_missing_jobs(
    names_by_defence: Mapping[str, Iterable[str]], budgets: Sequence[float], stored: pd.DataFrame
) -> Plan:
    stored_budgets, started = defaultdict(set), set()
    if len(stored):
        clean = stored[stored.attacker == "clean"]
        started = set(zip(clean.file, clean.foveation, strict=True))
        for row in stored[stored.attacker == "adaptive"].itertuples():
            stored_budgets[row.file, row.foveation].add(row.eps)
    jobs_by_name = defaultdict(list)
    for defence, names in names_by_defence.items():
        for name in names:
            if missing := tuple(eps for eps in budgets if eps not in stored_budgets[name, defence]):
                jobs_by_name[name].append(Job(defence, missing, (name, defence) not in started))
    plan: Plan = {}
    for name, jobs in jobs_by_name.items():
        plan.setdefault(tuple(jobs), []).append(name)
    return plan
