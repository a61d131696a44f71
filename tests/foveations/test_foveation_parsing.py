"""Parsing of user-defined foveations, with postponed annotations as in many users' files."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from enum import Enum
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import foveate
from foveate import FoveateError
from foveate.foveations import base, parse_foveation

pytestmark = pytest.mark.usefixtures("module_short_protocol")


class Side(Enum):
    LEFT = 1
    RIGHT = 2


@pytest.fixture(scope="module")
def typed_class():
    registry = dict(base.FOVEATION_REGISTRY)

    @dataclass(frozen=True)
    class Typed(foveate.WholeImage):
        flip: bool = True
        count: int = 1
        fraction: float | None = 0.5
        mode: Literal["RGB", "L", 8] = "L"
        text: str = "a"
        grid: tuple[int, int] = (1, 1)
        side: Side = Side.LEFT

    yield Typed
    base.FOVEATION_REGISTRY.clear()
    base.FOVEATION_REGISTRY.update(registry)


def test_settings_have_their_declared_types(typed_class):
    actual = parse_foveation(
        "typed:flip=false, count=3,fraction=none,mode=rgb,text=12,grid=2,3,side=RIGHT"
    )
    assert actual == typed_class(False, 3, None, "RGB", "12", (2, 3), Side.RIGHT)
    assert (actual.flip is False, type(parse_foveation("typed:fraction=1").fraction)) == (
        True,
        float,
    )


@pytest.mark.parametrize(
    "setting", ["flip=maybe", "flip", "count=1.5", "fraction=half", "mode=X", "grid=1"]
)
def test_a_setting_of_the_wrong_type_is_rejected(setting, typed_class):
    with pytest.raises(FoveateError, match=f"{setting.partition('=')[0]} must be"):
        parse_foveation(f"typed:{setting}")


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.tuples(
        st.booleans(),
        st.integers(),
        st.none() | st.floats(allow_nan=False),
        st.sampled_from(["RGB", "L", 8]),
        st.text("abcXYZ019_"),
        st.tuples(st.integers(), st.integers()),
        st.sampled_from(Side),
    )
)
def test_str_and_parse_foveation_round_trip(typed_class, values):
    assert parse_foveation(str(typed_class(*values))) == typed_class(*values)


def test_a_class_cannot_take_a_built_in_name():
    with pytest.raises(FoveateError, match=r"clashes with foveate.*Blur"):

        class Blur(foveate.WholeImage):
            pass

    assert type(parse_foveation("blur")) is foveate.Blur


def test_a_center_crop_subclass_is_not_named_none(typed_class):
    class Centered(foveate.CenterCrop):
        pass

    assert (str(Centered()), parse_foveation("none")) == ("centered", foveate.CenterCrop())


def test_a_class_can_be_redefined_in_the_same_file(typed_class):
    for _ in range(2):

        class Redefined(foveate.WholeImage):
            pass

    assert type(parse_foveation("redefined")) is Redefined


def test_two_foveations_with_the_same_name_are_rejected(photo_directory, classifier, tmp_path):
    foveations = [foveate.SaliencyCrop(saliency=lambda x, c=c: x[:, c]) for c in (0, 1)]
    with pytest.raises(FoveateError, match="Two defences are named"):
        foveate.audit(photo_directory, classifier, foveations=foveations, out=tmp_path / "out")


@pytest.mark.parametrize("name", foveate.__all__)
def test_a_public_name_has_a_docstring_and_no_var_keyword_parameter(name):
    public = getattr(foveate, name)
    assert public.__doc__
    if inspect.isfunction(public):
        assert inspect.getfullargspec(inspect.unwrap(public)).varkw is None
