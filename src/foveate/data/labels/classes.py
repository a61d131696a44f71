"""A model's class list: reading it, and matching labels and class names to its indices."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from foveate.core.errors import FoveateError, require, spell_option
from foveate.data.filesystem import read_text

WORDNET_ID = re.compile(r"n\d{8}\b")
# The missing values of spreadsheets, R, pandas and SQL, after `normalize_name`.
_MISSING_VALUE = re.compile(
    r"|#?n[/.]?a\.?|<na>|-?nan|null|\\n|\?+|\.|[\u2013\u2014]|-1([.,]0+)?|#.+[!?]"
)
# These are missing values among numeric labels, and class names among text labels.
_MISSING_NUMBER = ("none", "unknown", "missing", "unlabeled", "unlabelled")
_NUMBERED_LINE = re.compile(r"""\{?\s*(\d+)(?:\s*[:,;.]\s*|\s+)(['"]?)(.+?)\2,?\}?""")
_SAME_LIST_FRACTION = 0.95  # two class lists are the same if this fraction matches in order


@dataclass(frozen=True)
class Classes:
    """Class descriptions in the model's order, such as "cat" or "n01440764 tench, Tinca tinca"."""

    descriptions: tuple[str, ...]

    @staticmethod
    def from_imagenet(subset: str = "imagenet-1k", background: bool = False) -> "Classes":
        """Return ImageNet's classes. `background` prepends the class 0 of TensorFlow's models."""
        from timm.data import ImageNetInfo  # importing timm takes seconds

        info = ImageNetInfo(subset)
        lines = (f"{wnid} {info.label_name_to_description(wnid)}" for wnid in info.label_names())
        return Classes((*["background"] * background, *lines))

    @staticmethod
    def from_count(count: int) -> "Classes":
        return Classes(tuple(map(str, range(count))))

    @staticmethod
    def from_labels(
        labels: Sequence[str], count: int, source_classes: Sequence[str] | None = None
    ) -> "Classes":
        """Infer a model's `count` unnamed classes from the data's text labels or class list."""
        if source_classes and count == len(source_classes):
            return Classes(tuple(source_classes))
        numeric_count = sum(parse_index(label) is not None for label in labels)
        is_imagenet = count in (1000, 1001)
        # Numeric labels are indices, even if a minority of the labels is not numeric.
        is_numeric = 2 * numeric_count >= len(labels)
        if is_numeric and not (is_imagenet and (source_classes or numeric_count < len(labels))):
            return Classes.from_count(count)
        has_outliers = 0 < sum(not WORDNET_ID.match(label) for label in labels) < count / 2
        if is_imagenet and (source_classes or is_numeric or has_outliers or len(labels) != count):
            return Classes.from_imagenet(background=count == 1001)
        require(
            len(labels) == count,
            f"The model has {count} unnamed classes, but the data has {len(labels)} labels. List "
            f"the model's classes in order, one on each line, in {spell_option('--classes FILE')}.",
        )
        return Classes(tuple(sorted(labels)))  # the order of torchvision's ImageFolder

    @staticmethod
    def list_numeric_orders(labels: Sequence[str], count: int) -> list["Classes"]:
        """Return the class orders that numeric `labels` allow: sorted as numbers, or as text."""
        numbers = [number for label in labels if (number := parse_index(label)) is not None]
        if len(numbers) < len(labels):
            return []
        start = int(max(numbers) == count and min(numbers) > 0)
        name_lists = [[str(start + index) for index in range(count)], list(labels)]
        orders = [
            Classes(tuple(sorted(names, key=lambda name: (by_number and parse_index(name), name))))
            for by_number in (True, False)
            for names in name_lists
            if len(names) == count
        ]
        return [order for order in dict.fromkeys(orders) if all(map(order.has_label, labels))]

    def check_count(self, output_count: int) -> None:
        if len(self) != output_count:
            raise FoveateError(
                f"The model has {output_count} outputs and {len(self)} class names. "
                f"{spell_option('--classes')} must name each output, in the model's order."
            )

    def __len__(self) -> int:
        return len(self.descriptions)

    def get_name(self, index: int, reject: int | None = None) -> str:
        """Return the first synonym of class `index`, or "rejected" for the `reject` class."""
        if index == reject:
            return "rejected"
        description = self.descriptions[index]
        return WORDNET_ID.sub("", description).split(",")[0].strip() or description

    def get_index(self, label: str) -> int:
        """Return the class of a name, WordNet id or index. Raise if it is unknown or ambiguous."""
        # Stored problems that start with "the label" are recognised when a run is resumed.
        for table in self._lookup_tables:
            if indices := table.get(normalize_name(label)):
                options = " or ".join(map(str, sorted(indices)))
                require(len(indices) == 1, f"the label {label!r} could be class {options}")
                return min(indices)
        index = parse_index(label)
        if index is not None and index < len(self) and self.is_index_allowed:
            return index
        raise FoveateError(f"the label {label!r} is none of the model's {len(self)} classes")

    def find_index(self, label: str) -> int | None:
        """Return the class of `label`, or None if it is unknown or ambiguous."""
        try:
            return self.get_index(label)
        except FoveateError:
            return None

    def has_label(self, label: str) -> bool:
        return self.find_index(label) is not None

    @cached_property
    def is_index_allowed(self) -> bool:
        """Whether a label may be an index. False if the names are numbers in the index range."""
        numbers = {parse_index(name) for table in self._lookup_tables for name in table}
        return len(numbers.intersection(range(len(self)))) < len(self) - 1

    @cached_property
    def _lookup_tables(self) -> list[dict[str, set[int]]]:
        """Class indices by normalised name, in order of priority: ids and main names, synonyms."""
        primary, synonyms = defaultdict(set), defaultdict(set)
        for index, description in enumerate(self.descriptions):
            words = WORDNET_ID.sub("", description)
            for name in description, words, self.get_name(index), *WORDNET_ID.findall(description):
                primary[normalize_name(name)].add(index)
            for name in words.split(","):
                synonyms[normalize_name(name)].add(index)
        return [primary, synonyms]


def match_class_names(names: Sequence[str], classes: Classes) -> list[int | None] | None:
    """Return the index in `classes` of each of a data set's class `names`, or None if unmatched.

    Return None instead of a list if the names give no information about the class order.
    """
    indices = [classes.find_index(name) for name in names]
    matches = {position: index for position, index in enumerate(indices) if index is not None}
    if len(set(matches.values())) == len(names):
        return indices
    if len(names) != len(classes):
        return indices if matches else None
    if not matches or (None not in map(parse_index, names) and classes.is_index_allowed):
        return None  # such as directories numbered from 1
    in_order_count = sum(position == index for position, index in matches.items())
    if in_order_count < min(len(matches), _SAME_LIST_FRACTION * len(names)):
        return indices
    # The lists differ only in spelling: ImageNet's two cranes are "crane" and "crane2" on the Hub.
    return [
        position if _has_common_synonym(name, classes.descriptions[position]) else indices[position]
        for position, name in enumerate(names)
    ]


def _has_common_synonym(name: str, description: str) -> bool:
    """Return whether a synonym in one contains a synonym in the other: "airplane", "plane"."""
    first, second = (
        list(filter(None, map(normalize_name, WORDNET_ID.sub("", text).split(","))))
        for text in (name, description)
    )
    return name == description or any(a in b or b in a for a in first for b in second)


def drop_missing_values(labels: Collection[str | int]) -> list[str | int]:
    """Return `labels` without missing values such as "n/a", "NULL" or "-1"."""
    valid = [label for label in labels if not _MISSING_VALUE.fullmatch(normalize_name(str(label)))]
    numbers = [label for label in valid if normalize_name(str(label)) not in _MISSING_NUMBER]
    are_numeric = len(numbers) > 1 and all(parse_index(str(n)) is not None for n in numbers)
    return numbers if are_numeric else valid


def normalize_name(text: str) -> str:
    """Normalise the case, separators, Unicode form and number format of a class name."""
    if (number := parse_index(text)) is not None:
        return str(number)
    return re.sub(r"[\s_-]+(?!\d)|\s+", " ", unicodedata.normalize("NFKC", text).casefold()).strip()


def parse_index(label: str) -> int | None:
    """Parse "3", "3.0", "3,00" or "3.000000e+00" as 3. Return None for other text, and "3,000"."""
    if not re.fullmatch(r"\d{1,15}(,0{1,2}|(\.\d*)?([eE]\+?0\d)?)", text := label.strip()):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def read_class_file(path: Path) -> tuple[str, ...]:
    """Read class descriptions from JSON, or from text with an optionally numbered name per line."""
    text = read_text(path)
    if path.suffix.lower() == ".json":
        try:
            names = _parse_class_json(json.loads(text))
        except (ValueError, TypeError, RecursionError) as error:
            expected = "a JSON list of classes, or map names to or from indices"
            raise FoveateError(f"{path} must be {expected} ({error}).") from error
    else:
        names = _parse_class_lines([line.strip() for line in text.splitlines() if line.strip()])
    require(len(names) > 1, f"{path} must name the model's classes, one on each line.")
    return tuple(names)


def _parse_class_json(content: Any) -> list[str]:
    if isinstance(content, list):
        return list(map(_format_name, content))
    pairs = dict(dict(content).get("id2label", content)).items()
    if all(isinstance(value, int) for _, value in pairs):  # torchvision's `class_to_idx`
        pairs = {number: name for name, number in pairs}.items()
    names = _sort_by_number([(int(number), _format_name(name)) for number, name in pairs])
    require(names, "its indices are not consecutive from 0 or 1")
    return names


def _format_name(name: Any) -> str:
    """Join a list, such as the `[WordNet id, name]` of ImageNet's class index."""
    require(isinstance(name, str | int | list), f"{name!r:.40} is not a class name")
    return " ".join(map(str, name)) if isinstance(name, list) else str(name)


def _parse_class_lines(lines: list[str]) -> list[str]:
    """Keep each full line as a synonym, because its number may be part of the name."""
    matches = [match for line in lines if (match := _NUMBERED_LINE.fullmatch(line))]
    if len({match[3] for match in matches}) < 0.99 * len(lines) or len(matches) < len(lines):
        return lines
    return _sort_by_number([(int(m[1]), f"{m[3]}, {m[0]}") for m in matches]) or lines


def _sort_by_number(pairs: Sequence[tuple[int, str]]) -> list[str]:
    """Return [] unless the numbers count from 0 or 1. One-based numbers become synonyms."""
    numbers = sorted(number for number, _ in pairs)
    if numbers == list(range(len(numbers))):
        return [name for _, name in sorted(pairs)]
    is_one_based = numbers == list(range(1, len(numbers) + 1))
    return [f"{name}, {number}" for number, name in sorted(pairs) if is_one_based]
