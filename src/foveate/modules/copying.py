"""Deep copies of models that `copy.deepcopy` cannot copy safely."""

import copy
from collections import OrderedDict

from torch import Tensor, nn


def copy_model[Model: nn.Module](model: Model) -> Model:
    """Return a deep copy of `model`, even if it is pruned or weight-normalised.

    Such models store a non-leaf tensor as an attribute, which `copy.deepcopy` rejects.
    """
    memo: dict[int, object] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in (*vars(module).values(), *module.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    for module in model.modules():
        # A copy of this wrapper would join the user's process group.
        if isinstance(module, nn.parallel.DistributedDataParallel):
            memo[id(module)] = nn.Sequential(OrderedDict(module=copy.deepcopy(module.module, memo)))
    return copy.deepcopy(model, memo)
