"""The exception for invalid input, argument validators, and the formatting of option names."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager

_is_command_line = False  # not a ContextVar, because worker threads build messages too
_BOOLEAN_OPTIONS = ("allow_chance", "restrict_classes", "save_examples")


class FoveateError(ValueError):
    """Invalid input. The message names the cause and, where possible, the fix."""


def require(condition: object, message: str) -> None:
    """Raise FoveateError with `message` unless `condition` is true."""
    if not condition:
        raise FoveateError(message)


def require_positive(name: str, value: float | None) -> None:
    """Require `value` to be None, or finite and above 0. `name` is a parameter or an `--option`."""
    _require_value(value is None or 0 < value < math.inf, name, "positive", value)


def require_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Require `value` to be None, or finite and from `low` to `high` inclusive."""
    expected = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
    is_valid = value is None or (low <= value <= high and value != math.inf)
    _require_value(is_valid, name, expected, value)


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Require `value` to be one of `choices`."""
    listed = ", ".join(str(choice) for choice in choices if choice is not None)
    _require_value(value in list(choices), name, f"one of {listed}", value)


def _require_value(is_valid: bool, name: str, expected: str, value: object) -> None:
    if not is_valid:
        name = spell_option(name) if name.startswith("--") else name
        raise FoveateError(f"{name} must be {expected}, got {value!r}.")


def summarize_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message."""
    return f"{type(error).__name__}: {error}".partition("\n")[0]


@contextmanager
def use_command_line_mode() -> Iterator[None]:
    """Mark the enclosed code as run by the `foveate` command."""
    global _is_command_line
    previous, _is_command_line = _is_command_line, True
    try:
        yield
    finally:
        _is_command_line = previous


def is_command_line() -> bool:
    return _is_command_line


def spell_option(usage: str) -> str:
    """Format `usage` for the interface in use: `--input-size PX`, or in Python `input_size=PX`.

    Call this for each option in a message. Whole messages are never rewritten, because they may
    quote the user's paths and names.
    """
    flag, _, value = usage.partition(" ")
    if is_command_line():
        return f"{flag.replace('_', '-')} {value}".rstrip()
    name = flag.removeprefix("--").replace("-", "_")
    value = "True" if name in _BOOLEAN_OPTIONS else value
    return f"`{name}={value}`" if value else f"`{name}`"
