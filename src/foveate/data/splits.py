"""Recognise train, validation and test splits in the names of arrays, directories and shards."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from foveate.core.errors import require

_SPLIT_WORD = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id|idation)?|test(?:ing)?)(?![a-z])")
HUB_SHARD = re.compile(r"(?:^|[-_.])\d+-of-(\d+).*")
# A shard number as pyarrow, Spark, Dask and DuckDB write it, and any text after it.
_NUMBERED_SHARD = re.compile(
    r"(?:^|[-_.])(?:(?:part|shard|chunk)[-_.]?\d.*|\d+$)|^[\da-f-]{32,}.*|(?<=[a-z])\d+$"
)


def parse_split(name: str) -> str | None:
    """Return "train", "validation", "test" or None for a `name` such as `x_test` or `val-0`."""
    words = _SPLIT_WORD.findall(str(name).lower())
    return {"tra": "train", "val": "validation", "tes": "test"}[words[-1][:3]] if words else None


def remove_split_word(name: str) -> str:
    return _SPLIT_WORD.sub("", name.lower())


def is_split_word(name: object) -> bool:
    return bool(_SPLIT_WORD.fullmatch(str(name).lower()))


def match_split_directories(names: Iterable[str]) -> dict[str, str]:
    """Return, by split, the largest group of `names` that differ only in their split word.

    `seg_train` and `seg_test` are such a group, but `bullet_train` and `test_tube` are not.
    """
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(names):
        if split := parse_split(name):
            groups[remove_split_word(name)].setdefault(split, name)
    return max(groups.values(), key=len, default={})


def group_shards(paths: Iterable[str]) -> dict[str, list[str]]:
    """Group shard `paths` by split name, which omits the directories that all splits share.

    `data/test-00000-of-00002.parquet` gives `test`. Next to another config,
    `small/test/0000.parquet` gives `small/test`.
    """
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for path in sorted(paths):
        *directories, stem = path.rpartition(".")[0].split("/")
        split = (HUB_SHARD if HUB_SHARD.search(stem) else _NUMBERED_SHARD).sub("", stem)
        groups[(*directories, *filter(None, [split]))].append(path)
    for shards in groups.values():
        totals = {int(m[1]) for path in shards if (m := HUB_SHARD.search(path.split("/")[-1]))}
        require(
            len(totals) < 2,
            f"{shards[0]} belongs to a split that exists in two versions, with "
            f"{' and '.join(map(str, sorted(totals)))} shards. Remove one version.",
        )
    common = set.intersection(*map(set, groups)) if len(groups) > 1 else set()
    names = ["/".join(part for part in key if part not in common) for key in groups]
    if not all(names) or len(set(names)) < len(names):
        names = ["/".join(key) or "." for key in groups]
    return dict(zip(names, groups.values(), strict=True))


def assign_split_keys(names: Collection[str]) -> dict[str | None, str]:
    """Key each of `names` by its `parse_split` if that is unambiguous, or else by itself.

    A single name without a split word has the key None.
    """
    if len(names) == 1:
        return {parse_split(name): name for name in names}
    differ_only_in_split = len(set(map(remove_split_word, names))) == 1
    keys = [parse_split(n) if differ_only_in_split or is_split_word(n) else None for n in names]
    pairs = zip(keys, names, strict=True)
    return {key if key and keys.count(key) == 1 else name: name for key, name in pairs}
