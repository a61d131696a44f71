"""Parsing of foveation names such as `random-crop:fixations=3` and `retinal+noise`."""

import ast
import inspect
import re
from contextlib import suppress
from dataclasses import fields
from enum import EnumType
from functools import reduce
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from foveate.core.errors import FoveateError, require
from foveate.foveations.base import FOVEATION_REGISTRY, Foveation
from foveate.foveations.chain import Chain

_KEYWORDS = {"true": True, "yes": True, "false": False, "no": False, "none": None}
_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "true or false"}
_PARSE_ERRORS = ValueError, TypeError, KeyError, SyntaxError


def get_foveation_classes() -> dict[str, type[Foveation]]:
    """Return every imported concrete foveation class by name, including user-defined ones."""
    registered = FOVEATION_REGISTRY.items()
    return {name: cls for name, cls in registered if not (inspect.isabstract(cls) or cls is Chain)}


def parse_foveation(text: str | Foveation) -> Foveation:
    """Return the foveation that `text` names, with each setting converted to its declared type."""
    if isinstance(text, Foveation):
        return text
    require(
        isinstance(text, str),
        f"Expected a foveation or its name, got {text!r:.80}. Pass a defended model in defences=.",
    )
    steps = re.split(r"\+(?![\d.])", text)  # a plus before a digit belongs to a number
    return reduce(Chain, map(_parse_step, steps))


def _parse_step(text: str) -> Foveation:
    name, _, assignments = (part.strip() for part in text.partition(":"))
    classes = get_foveation_classes()
    require(name in classes, f"There is no foveation {name!r}. Choose from {', '.join(classes)}.")
    valid_keys = [field.name.replace("_", "-") for field in fields(classes[name])]
    settings = {}
    for assignment in filter(None, re.split(r",(?=[\s\w-]+=|\s*$)", assignments)):
        key, _, value = (part.strip() for part in assignment.partition("="))
        require(
            key.replace("_", "-") in valid_keys,
            f"{name} has no setting {key!r}. It has: {', '.join(valid_keys) or 'none'}.",
        )
        hint = _get_type_hint(classes[name], field_name := key.replace("-", "_"))
        try:
            settings[field_name] = _parse_value(value, hint)
        except _PARSE_ERRORS:
            expected = _TYPE_DESCRIPTIONS.get(hint) or str(hint).removeprefix("typing.")
            raise FoveateError(f"{name}'s {key} must be {expected}, got {value!r}.") from None
    return classes[name](**settings)


def _get_type_hint(cls: type[Foveation], field_name: str) -> Any:
    try:
        return get_type_hints(cls)[field_name]
    except NameError:  # a postponed annotation uses a name imported only under TYPE_CHECKING
        return type(getattr(cls, field_name, ""))


def _parse_value(text: str, hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        for member in sorted(arguments, key=lambda member: member is str):  # str accepts any text
            with suppress(*_PARSE_ERRORS):
                return _parse_value(text, member)
    elif origin is Literal:
        return {str(literal).lower(): literal for literal in arguments}[text.lower()]
    elif tuple in (hint, origin):
        items = [item.strip(" '") for item in text.strip("()").split(",") if item.strip()]
        hints = arguments[:1] * len(items) if ... in arguments else arguments or [Any] * len(items)
        return tuple(_parse_value(*pair) for pair in zip(items, hints, strict=True))
    elif hint in (bool, type(None)):
        if isinstance(value := (_KEYWORDS | {"1": True, "0": False})[text.lower()], hint):
            return value
    elif hint in (Any, object):
        with suppress(ValueError, SyntaxError):
            return _KEYWORDS[text.lower()] if text.lower() in _KEYWORDS else ast.literal_eval(text)
        return text
    elif isinstance(hint, EnumType):
        return hint[text]
    elif origin is None:
        return hint(text)
    raise ValueError
