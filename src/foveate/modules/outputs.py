"""Selection of the class scores in a model's output, and the cached analysis of those scores."""

import re
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from foveate.core.errors import require
from foveate.core.tracing import is_compiled
from foveate.modules.modes import is_unblocking_disabled

_SCORE_KEYS = ("logits", "logit", "out", "output", "outputs", "scores", "probs", "probabilities")
# Attributes that may switch a head on or off. A number could be a counter, which changes each pass.
_SWITCH_TYPES = {bool, str, FunctionType, BuiltinFunctionType, MethodType, partial}


def select_scores(output: Any) -> Any:
    """Return the class scores in a model's `output`, which may be a tuple, a dict or a record.

    Raises:
        FoveateError: If several named entries could be the scores.
    """
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        output = dict(zip(output._fields, output, strict=True))
    elif is_dataclass(output) and not isinstance(output, Mapping):
        output = vars(output)
    if isinstance(output, Mapping):
        keys = {str(key).lower(): key for key, value in output.items() if value is not None}
        if score_key := next((key for key in _SCORE_KEYS if key in keys), None):
            return select_scores(output[keys[score_key]])
        tensors = {k: v for k, v in output.items() if torch.is_tensor(v) and v.is_floating_point()}
        if len(tensors) > 1:
            tensors = {k: v for k, v in tensors.items() if _is_score_like(str(k), v)} or tensors
        require(
            len(tensors) == 1,
            f"The model returns {', '.join(map(repr, output))}, and it is not clear which holds "
            "the class scores. Name that entry 'logits', or return only the scores.",
        )
        return next(iter(tensors.values()))
    if isinstance(output, tuple | list) and output:
        return select_scores(output[0])
    return getattr(output, "logits", output)


def _is_score_like(key: str, value: Tensor) -> bool:
    is_auxiliary = re.search("feat|embed|hidden|latent|aux|loss|att(ention|n)", key.lower())
    return not is_auxiliary and value.ndim > 0 and sum(size != 1 for size in value.shape[1:]) < 2


@dataclass
class OutputAnalysis:
    """What earlier forward passes showed about a module's output. None means not yet known."""

    signature: list[object] | None = None  # of the module at the time; see `_compute_signature`
    has_head: bool | None = None  # it ends in a softmax or sigmoid that `HeadRecorder` can undo
    head_index: int | None = None  # from the latest `HeadRecorder.find_logits`
    has_control_flow: bool | None = None
    is_probability: bool | None = None  # applies to an output with one column
    needs_two_images: bool = False

    def reset(self, signature: list[object] | None = None) -> None:
        vars(self).update(vars(OutputAnalysis(signature)))


class _AnalysisLink(weakref.ref[nn.Module]):
    """A weak reference to a module, which `weakref.getweakrefs` finds from that module.

    This attaches `analysis` to a user's module without modifying it, and without a global table.
    """

    analysis: OutputAnalysis


class OutputCache:
    """Keeps the analyses of the modules that its owner calls. Copies and pickles start empty.

    All caches share one analysis per module, so resetting it leaves no stale copy.
    """

    def __init__(self) -> None:
        self._entries = weakref.WeakKeyDictionary[nn.Module, tuple[OutputAnalysis, _AnalysisLink]]()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OutputCache, ()

    def get_analysis(self, model: nn.Module) -> OutputAnalysis:
        """Return the analysis of `model`, reset if its signature has changed."""
        if model not in self._entries:
            if is_compiled():
                return OutputAnalysis()
            analysis, link = find_analysis(model) or OutputAnalysis(), _AnalysisLink(model)
            link.analysis = analysis
            self._entries[model] = analysis, link  # Dynamo cannot read `link.analysis`
        analysis = self._entries[model][0]
        if is_compiled() or is_unblocking_disabled():  # saliency adds temporary hooks for each pass
            return analysis
        if analysis.signature != (signature := _compute_signature(model)):
            analysis.reset(signature)
        return analysis


def find_analysis(model: nn.Module) -> OutputAnalysis | None:
    """Return the analysis of `model`, if any `OutputCache` holds it."""
    links = (ref for ref in weakref.getweakrefs(model) if isinstance(ref, _AnalysisLink))
    return next((link.analysis for link in links), None)


def reset_output_analyses(model: nn.Module) -> None:
    """Reset the analyses of `model` and its submodules. A signature does not show every edit."""
    for analysis in filter(None, map(find_analysis, model.modules())):
        analysis.reset()


def _compute_signature(model: nn.Module) -> list[object]:
    """Identify the children, hooks and switches of `model`, of its last child, and so on."""
    signature: list[object] = []
    layer: nn.Module | None = model
    while layer is not None:
        children = list(layer._modules.values())
        signature += weakref.ref(layer), type(layer), *map(id, children), *layer._forward_hooks
        for name, value in vars(layer).items():
            if type(value) in _SWITCH_TYPES and name != "training":
                signature += name, hash(value)  # a method itself would keep `model` alive
        layer = children[-1] if children else None
    return signature
