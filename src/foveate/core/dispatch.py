"""Building blocks for the torch modes that intercept the operators of a forward pass."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


def get_operator_name(func: Callable[..., Any]) -> str:
    """Return the name shared by an operator's function, method, ATen and in-place forms."""
    name = getattr(func, "__name__", "").partition(".")[0]
    return name if name.startswith("__") else name.removesuffix("_")


class OperatorMode(TorchDispatchMode):
    """A dispatch mode that also receives higher-order operators, which torch otherwise rejects."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Omit the `torch.compiler.disable` wrapper, which is slow and needless in eager mode."""
        return False


class PythonControlFlow(TorchFunctionMode):
    """Run `torch.cond` and `torch.while_loop` as Python control flow.

    As operators they are traced again for each backward pass, and no other mode sees inside them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.was_used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_higher_order = getattr(func, "namespace", None) == "higher_order"
        if not is_higher_order or func.__name__ not in ("cond", "while_loop"):
            return func(*args, **kwargs or {})
        self.was_used = True
        with self:  # for nested control flow
            if func.__name__ == "cond":
                predicate, true_branch, false_branch, operands = args
                return (true_branch if predicate else false_branch)(*operands)
            condition, body, carried, constants = args
            while condition(*carried, *constants):
                carried = body(*carried, *constants)
            return carried
