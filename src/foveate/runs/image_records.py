"""The identity that a run stores for each image, and the pairing of images across runs."""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence

import pandas as pd

from foveate.core import rng
from foveate.core.errors import require, spell_option
from foveate.data.dataset import Dataset
from foveate.runs.directory import RunDirectory

NO_CLASS = -1  # the `class_index` of an image whose label is missing or unknown to the model
# `mark` is a digest of the whole entry, with its name. `content_key` is one of the image alone.
_COLUMNS = ["file", "mark", "box_key", "class_index", "class_name", "content_key"]


def build_image_records(
    dataset: Dataset, content_keys: Mapping[str, str] | None = None
) -> pd.DataFrame:
    """Return the `marks` table of a part, with a row for each entry of `dataset`."""
    rows = []
    for name, identity in dataset.compute_identities().items():
        index, class_name = dataset.find_class_index(identity.label), ""
        if index is not None and dataset.classes:
            class_name = dataset.classes.get_name(index)
        mark, class_index = rng.hash_to_key(identity.digest), NO_CLASS if index is None else index
        content_key = (content_keys or {}).get(name)
        rows.append((name, mark, identity.box_key, class_index, class_name, content_key))
    return pd.DataFrame(rows, columns=_COLUMNS)


def read_image_records(run: RunDirectory) -> pd.DataFrame:
    """Return the stored records, indexed by file name, with nulls for what a format lacks.

    Format 2 has only `mark`, and format 1 nothing. Their class indices come from the results.
    """
    stored = run.read_table("*", "marks").reindex(columns=_COLUMNS).astype({"mark": "Int64"})
    records = stored.drop_duplicates("file").set_index("file")
    if stored.class_index.isna().any() or not len(stored):
        results = run.read_table("*", "results").reindex(columns=["file", "label"])
        labels = results.drop_duplicates("file").set_index("file").label
        records = records.reindex(records.index.union(labels.index))
        if run.settings.get("labelled"):
            records["class_index"] = records.class_index.fillna(labels)
    return records


def pair_images(runs: Sequence[RunDirectory], names: Sequence[Sequence[str]]) -> list[list[str]]:
    """Return the images with equal content and label in all `runs`, as aligned lists of names.

    `names` has the candidates of each run. Copies of an image are paired one to one.
    """
    records = [
        read_image_records(run).loc[sorted(set(candidates))]
        for run, candidates in zip(runs, names, strict=True)
    ]
    pairings = [
        _pair_two_runs((runs[0], runs[i]), (records[0], records[i])) for i in range(1, len(runs))
    ]
    shared = [name for name in records[0].index if all(name in pairs for pairs in pairings)]
    require(shared, "No image is in all of these runs.")
    return [shared, *([pairs[name] for name in shared] for pairs in pairings)]


def _pair_two_runs(runs: Sequence[RunDirectory], records: Sequence[pd.DataFrame]) -> dict[str, str]:
    """Map the first run's file names to the second's."""
    both_paths = " and ".join(str(run.path) for run in runs)
    run_records = list(zip(runs, records, strict=True))
    old_paths = [str(run.path) for run, table in run_records if table.content_key.isna().any()]
    if not old_paths:
        keys = [table.content_key for table in records]
    elif all(table.mark.notna().all() for table in records):
        keys = [table.mark for table in records]
    else:  # format 1 has one digest of all its data
        keys = [run.settings["data"] + table.index.to_series() for run, table in run_records]
    has_common_content = not set(keys[0]).isdisjoint(keys[1])
    require(
        has_common_content or not old_paths,
        f"{both_paths} cannot be shown to have an image in common: an earlier release wrote "
        f"{' and '.join(old_paths)}, and stored no digest of image content alone. Such a run can "
        "be compared only with one on the same data under the same names. Repeat it with a new "
        f"{spell_option('--out')}.",
    )
    require(has_common_content, f"{both_paths} have no image in common.")
    # Two models may give one class different indices, or different names.
    pairs: dict[str, str] = {}
    for column in ["class_index"] if old_paths else ["class_name", "class_index"]:
        labels = [table[column].fillna(NO_CLASS).to_dict() for table in records]
        unpaired = defaultdict[Hashable, deque[str]](deque)  # second run's names, by key and label
        for name, key in keys[1].drop(list(pairs.values())).items():
            unpaired[key, labels[1][name]].append(name)
        for name, key in keys[0].drop(list(pairs)).items():
            if candidates := unpaired[key, labels[0][name]]:
                pairs[name] = candidates.popleft()
    require(pairs, f"{both_paths} have images in common, but none with the same label in both.")
    return pairs
