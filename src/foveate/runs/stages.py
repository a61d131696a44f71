"""One stage of a run over a data set: streamed in chunks, sharded over ranks, and resumable."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import pandas as pd
import torch

from foveate.core.memory import release_freed_memory
from foveate.data.chunks import Chunk
from foveate.data.dataset import Dataset
from foveate.runs import distributed
from foveate.runs.directory import RunDirectory
from foveate.runs.image_records import build_image_records

ProgressCallback = Callable[[str, float, float], None]  # (task, completed, total)
Tables = Mapping[str, pd.DataFrame]
# Rows to store for a chunk, each with the fraction of the chunk's work that is then complete.
ChunkResults = Iterable[tuple[float, Tables]]
ChunkProcessor = Callable[[Chunk], ChunkResults]
_RELEASE_INTERVAL_SECONDS = 5  # the page faults after a release take a fraction of a second


def ignore_progress(task: str, completed: float, total: float) -> None:
    pass


def run_stage(
    run_directory: RunDirectory,
    stage: str,
    dataset: Dataset,
    process_chunk: ChunkProcessor,
    chunk_size: int,
    progress: ProgressCallback,
    *,
    task: str | None = None,
    first_chunk_size: int | None = None,
    on_stored: Callable[[], None] = lambda: None,
) -> None:
    """Call `process_chunk` on the images that `stage` has not completed, and store each result.

    Each part also gets the tables `problems` (unusable images) and `marks` (image records).

    Args:
        task: The label that `progress` receives; by default `stage`.
        first_chunk_size: Start with this many images and double, so that results appear early.
        on_stored: Called after each part but the last.
    """
    task, total, world_size = task or stage, len(dataset), distributed.get_world_size()
    completed_names = distributed.broadcast(run_directory.get_completed(stage))
    pending = [name for name in dataset.names if name not in completed_names]
    shard = replace(dataset, names=distributed.get_local_shard(pending), needs_content_keys=True)
    completed, last_release = total - len(pending), time.monotonic()

    def report_fraction(fraction: float) -> None:
        if fraction < 1:
            in_progress = min(len(chunk.names) * world_size, total - completed)
            progress(task, completed + fraction * in_progress, total)

    progress(task, completed, total)
    for chunk in shard.alike(chunk_size, first_chunk_size):
        results = _process_or_split(process_chunk, chunk, report_fraction) if chunk.names else []
        tables = {
            name: pd.concat([result[name] for result in results if name in result])
            for name in set().union(*results)
        }
        names = sorted({*chunk.names, *(problem.file for problem in chunk.problems)})
        tables["problems"] = pd.DataFrame(map(vars, chunk.problems))
        tables["marks"] = build_image_records(replace(dataset, names=names), chunk.content_keys)
        run_directory.add_part(stage, names, tables)
        if time.monotonic() - last_release > _RELEASE_INTERVAL_SECONDS:
            release_freed_memory()
            last_release = time.monotonic()
        completed += len(names) * world_size
        progress(task, min(completed, total), total)
        if completed < total:
            on_stored()
    distributed.barrier()


def _process_or_split(
    process_chunk: ChunkProcessor, chunk: Chunk, report_fraction: Callable[[float], None]
) -> list[Tables]:
    """Collect the results for `chunk`. After an out-of-memory error, process each half."""
    try:
        results = []
        for fraction, tables in process_chunk(chunk):
            results.append(tables)
            report_fraction(fraction)
        return results
    except torch.OutOfMemoryError:
        if len(chunk.names) == 1:
            raise
    # Retry outside the handler, where the traceback no longer holds the tensors.
    middle = len(chunk.names) // 2
    first_half = _process_or_split(process_chunk, chunk[:middle], report_fraction)
    return first_half + _process_or_split(process_chunk, chunk[middle:], report_fraction)
