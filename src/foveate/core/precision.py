"""Context managers that override the caller's autograd and precision settings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def use_default_autograd_mode() -> Iterator[None]:
    """Suspend the caller's `no_grad`, `inference_mode` and `autocast`."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda" if torch.cuda.is_available() else "cpu", enabled=False),
    ):
        yield


@contextmanager
def use_full_float32() -> Iterator[None]:
    """Disable TF32 and bfloat16 in float32 operators, whose error can undo a minimal perturbation.

    Torch has legacy flags and per-operator `fp32_precision` flags, and reading a legacy flag raises
    if they disagree. So both are set, the legacy flags first because they overwrite the others.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    operators = backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn

    def set_flags(matmul_precision: str, allow_tf32: bool, precisions: list[str]) -> None:
        torch.set_float32_matmul_precision(matmul_precision)
        cudnn.allow_tf32 = allow_tf32
        for operator, precision in zip(operators, precisions, strict=True):
            if operator.fp32_precision != precision:  # assigning it stops it from being inherited
                operator.fp32_precision = precision

    is_cudnn_tf32 = cudnn.conv.fp32_precision == cudnn.rnn.fp32_precision == "tf32"
    previous_flags = (
        _read_legacy_flag(torch.get_float32_matmul_precision, default="highest"),
        _read_legacy_flag(lambda: cudnn.allow_tf32, default=not is_cudnn_tf32),
        [operator.fp32_precision for operator in operators],
    )
    set_flags("highest", False, ["ieee"] * len(operators))
    try:
        yield
    finally:
        set_flags(*previous_flags)


def _read_legacy_flag[Flag](read: Callable[[], Flag], default: Flag) -> Flag:
    try:
        return read()
    except RuntimeError:  # the caller's `fp32_precision` flags contradict it
        return default
