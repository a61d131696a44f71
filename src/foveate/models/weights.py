"""Finding the state dict in a weights file that matches a network, and loading it."""

import logging
import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from foveate.core.errors import require, spell_option
from foveate.models.serialization.state_dicts import read_state_dicts

DEFAULT_CLASS_COUNT = 1000  # of a network that is created before its weights give the true count
_WRAPPER_NAMES = re.compile(r"(?<![^.])((module|_orig_mod)\.)+")  # DataParallel and torch.compile
_CONVENTIONAL_LOCATION = re.compile(r"((state_dict|model_state_dict|model|net)(\.|$))*")
# Counters of batch norm, AveragedModel and the thop profiler, which no prediction depends on.
_COUNTERS = ("num_batches_tracked", "n_averaged", "total_ops", "total_params")
_log = logging.getLogger("foveate")


@dataclass(frozen=True)
class MatchedWeights:
    """A state dict from a file, with its keys renamed to a network's."""

    path: Path
    location: str  # dotted path of the dict and key prefix in the file, such as "state_dict.ema"
    state_dict: dict[str, Any]

    @property
    def notes(self) -> dict[str, str]:
        return {"weights": f"{self.path.name}:{self.location}".removesuffix(":")}

    def resize_heads(self, network: nn.Module) -> int:
        """Resize layers with `DEFAULT_CLASS_COUNT` outputs to the weights; return the new count."""
        class_count = DEFAULT_CLASS_COUNT
        for layer_name, layer in network.named_modules():
            weight = self.state_dict.get(f"{layer_name}.weight")
            if weight is None or not isinstance(layer, nn.Linear | nn.Conv2d):
                continue
            if len(layer.weight) == DEFAULT_CLASS_COUNT != len(weight):
                class_count = len(weight)
                setattr(layer, "out_channels" if weight.ndim == 4 else "out_features", class_count)
                for name, parameter in list(layer.named_parameters()):
                    zeros = parameter.new_zeros(class_count, *parameter.shape[1:])
                    setattr(layer, name, nn.Parameter(zeros))
        return class_count

    def load_into(self, network: nn.Module) -> None:
        """Load the weights into `network`. Only `_COUNTERS` may be missing."""
        target, state_dict = network.state_dict(), OrderedDict(self.state_dict)
        # Unknown keys may be an older layout, which layers convert only without version metadata.
        if state_dict.keys() <= target.keys():
            state_dict._metadata = getattr(target, "_metadata", None)  # type: ignore[attr-defined]
        for key in filter(_is_counter, target):
            state_dict.setdefault(key, target[key])
        try:
            missing, unexpected = network.load_state_dict(state_dict, strict=False)
        except (RuntimeError, ValueError) as error:
            mismatched = re.findall(r"size mismatch for (\S+):", str(error)) or [str(error)]
            self.check_keys((), (), mismatched)
        else:
            self.check_keys(missing, unexpected, ())

    def check_keys(
        self, missing: Collection[str], unexpected: Collection[str], mismatched: Collection[str]
    ) -> None:
        """Raise FoveateError if any key is missing, unexpected or of a mismatched shape."""
        groups = {"missing": missing, "unexpected": unexpected, "size mismatch for": mismatched}
        errors = [f"{kind} {_format_keys(keys)}" for kind, keys in groups.items() if keys]
        require(
            not errors,
            f"The weights in {self.path} do not match the model: {'; '.join(errors)}. They must "
            f"include a classifier. Check {spell_option('--model')} and "
            f"{spell_option('--input-size')}, or create their network in a module:factory.",
        )


@dataclass(frozen=True)
class WeightsFile:
    path: Path
    state_dicts: Mapping[str, Mapping[str, Any]]  # by dotted path in the file
    selected_location: str = ""

    @classmethod
    def from_path(cls, source: str | Path) -> Self:
        """Read `FILE`, or `FILE:LOCATION` such as `last.ckpt:state_dict.ema`."""
        path, colon, location = str(source).rpartition(":")
        if not (colon and Path(path).is_file()) or Path(source).exists():
            path, location = str(source), ""
        return cls(Path(path), read_state_dicts(Path(path)), location)

    def match_network(self, network: nn.Module) -> MatchedWeights:
        """Return the weights under the dict and key prefix that match most keys of `network`."""
        target, state_dicts = network.state_dict(), self.state_dicts
        target_keys = _index_by_canonical_key(target)
        scores = self._score_prefixes(target, target_keys)
        file_keys = [_join_keys(path, key) for path, keys in state_dicts.items() for key in keys]
        selection = self.selected_location and f" under {self.selected_location!r}"
        require(
            scores,
            f"The weights in {self.path}{selection} do not match the model: the model has "
            f"{_format_keys(target)}, and the file has {_format_keys(file_keys)}. Check "
            f"{spell_option('--model')}.",
        )
        top_score = max(scores.values())
        candidates = [candidate for candidate, score in scores.items() if score == top_score]
        matches = [self._rename_keys(*candidate, target, target_keys) for candidate in candidates]
        match = self._select_match(matches)
        dict_path, _ = candidates[matches.index(match)]
        prefixes = tuple(prefix for path, prefix in candidates if path == dict_path)
        self._check_unused_keys(state_dicts[dict_path], prefixes, match.location)
        return match

    def _score_prefixes(
        self, target: Mapping[str, Any], target_keys: Mapping[str, str]
    ) -> dict[tuple[str, str], int]:
        """Score each selected (dict path, key prefix): 1 per matching key, 2 if shapes match."""
        scores: Counter[tuple[str, str]] = Counter()
        for dict_path, state_dict in self.state_dicts.items():
            for key, value in state_dict.items():
                parts = _WRAPPER_NAMES.sub("", key).split(".")
                for split in range(len(parts)):
                    prefix = ".".join([*parts[:split], ""])
                    suffix = _canonicalize_key(".".join(parts[split:]))
                    name = target_keys.get(suffix) or target_keys.get(suffix.removesuffix("_orig"))
                    if name:
                        same_shape = getattr(value, "shape", 0) == getattr(target[name], "shape", 0)
                        scores[dict_path, prefix] += 1 + same_shape
        root = self.selected_location and f"{self.selected_location.rstrip('.')}."
        return {pair: scores[pair] for pair in scores if f"{_join_keys(*pair)}.".startswith(root)}

    def _rename_keys(
        self, dict_path: str, prefix: str, target: Collection[str], target_keys: Mapping[str, str]
    ) -> MatchedWeights:
        renamed = {}
        for key, value in self.state_dicts[dict_path].items():
            if (unwrapped := _WRAPPER_NAMES.sub("", key)).startswith(prefix):
                suffix = unwrapped.removeprefix(prefix)
                name = key if key in target else target_keys.get(_canonicalize_key(suffix))
                if name or (torch.is_tensor(value) and not _is_counter(key)):
                    renamed[name or suffix] = value
        # torch.nn.utils.prune saves a parameter as the two factors NAME_orig and NAME_mask.
        for key in [key for key in renamed if key.endswith("_orig") and key not in target]:
            stem = key.removesuffix("_orig")
            if (name := target_keys.get(_canonicalize_key(stem))) and f"{stem}_mask" in renamed:
                renamed[name] = renamed.pop(key) * renamed.pop(f"{stem}_mask")
        return MatchedWeights(self.path, _join_keys(dict_path, prefix), renamed)

    def _select_match(self, matches: list[MatchedWeights]) -> MatchedWeights:
        """Choose between copies of a model, such as its weights and their moving average."""
        preferred = [match for match in matches if _CONVENTIONAL_LOCATION.fullmatch(match.location)]
        best = (preferred or matches)[0]
        if others := [match.location for match in matches if not _is_equal(match, best)]:
            example = f"{self.path}:{others[0]}"
            require(
                len(preferred) == 1,
                f"{self.path} contains several matching state dicts: {best.location}, "
                f"{', '.join(others)}. Select one in {spell_option('--weights')}, as in {example}.",
            )
            _log.warning("Using %s. For other weights, pass %s.", best.notes["weights"], example)
        return best

    def _check_unused_keys(
        self, state_dict: Mapping[str, Any], prefixes: tuple[str, ...], location: str
    ) -> None:
        """Reject layers and normalisation constants outside `prefixes`. Loss weights may remain."""
        unused = [
            key
            for key, value in state_dict.items()
            if not _WRAPPER_NAMES.sub("", key).startswith(prefixes) and torch.is_tensor(value)
            if value.ndim > 1 or (value.ndim and key.endswith(("mean", "std")))
        ]
        require(
            not unused or self.selected_location == location,
            f"{self.path} also contains {_format_keys(unused)}, which the model does not have. "
            "Create the complete network in a module:factory, or ignore these keys by passing "
            f"{self.path}:{location} as {spell_option('--weights')}.",
        )


def _index_by_canonical_key(keys: Collection[str]) -> dict[str, str]:
    """Map canonical keys to `keys`. A prefix common to all is a wrapper module, and is removed."""
    names = {key: _WRAPPER_NAMES.sub("", key) for key in keys if not key.endswith("n_averaged")}
    while len({name.partition(".")[0] for name in names.values()}) == 1 and all(
        "." in name for name in names.values()
    ):
        names = {key: name.partition(".")[2] for key, name in names.items()}
    return {_canonicalize_key(name): key for key, name in names.items()}


def _canonicalize_key(key: str) -> str:
    """Remove dots before digits: DenseNet's pretrained weights have `norm.1` for `norm1`."""
    return re.sub(r"(?<=[a-z])\.(?=\d)", "", key)


def _is_counter(key: str) -> bool:
    return key.rpartition(".")[2] in _COUNTERS


def _is_equal(first: MatchedWeights, second: MatchedWeights) -> bool:
    return first.state_dict.keys() == second.state_dict.keys() and all(
        value.equal(second.state_dict[key])
        for key, value in first.state_dict.items()
        if torch.is_tensor(value)
    )


def _join_keys(dict_path: str, key: str) -> str:
    return f"{dict_path}.{key}".strip(".")


def _format_keys(keys: Collection[str]) -> str:
    remainder = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
    return ", ".join(sorted(keys)[:3]) + remainder or "no keys"
