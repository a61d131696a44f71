"""Matching labels and class names to a model's classes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import PROPERTY_SETTINGS

from foveate import FoveateError
from foveate.data.labels.classes import Classes, match_class_names


@pytest.mark.parametrize(
    "label", ["2", "2.0", "n01484850", "great white shark", "Great_White_Shark", "man-eater"]
)
def test_label_may_be_an_index_wordnet_id_or_name(label):
    assert Classes.from_imagenet().get_index(label) == 2


@pytest.mark.parametrize(
    ("label", "message"), [("maillot", "638 or 639"), ("1000", "none of"), ("-1", "none of")]
)
def test_ambiguous_or_unknown_label_raises(label, message):
    with pytest.raises(FoveateError, match=message):
        Classes.from_imagenet().get_index(label)


@PROPERTY_SETTINGS
@given(st.integers(0, 11), st.sampled_from(["{}", "{:03}", "{:.1f}", "{:.3f}", "{:f}", "{:.18e}"]))
def test_numeric_label_is_independent_of_number_format(number, template):
    sorted_as_text = Classes(tuple(sorted(map(str, range(12)))))
    assert sorted_as_text.get_name(sorted_as_text.get_index(template.format(number))) == str(number)
    assert Classes(tuple("abcdefghijkl")).get_index(template.format(number)) == number
    assert not sorted_as_text.has_label(f"{number}.5")
    assert not sorted_as_text.has_label(f"{number},000")


def test_numeric_class_names_disable_index_labels():
    assert not Classes(("1", "2", "3")).has_label("0")
    assert Classes(("10", "20", "50")).get_index("2") == 2


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["plane", "bird", "cat"], [0, 1, 2]),
        (["airplane", "monkey", "cat"], [0, None, 2]),
        (["cat", "monkey", "airplane"], [2, None, 0]),
        (["avion", "oiseau", "chat"], None),
        (["1", "2", "3"], None),
    ],
)
def test_class_lists_match_by_name(names, expected):
    assert match_class_names(names, Classes(("airplane", "bird", "cat"))) == expected


def test_duplicate_imagenet_names_keep_their_indices():
    classes = Classes.from_imagenet()
    names = [description.partition(" ")[2] for description in classes.descriptions]
    for cranes in (("crane", "crane2"), ("crane", "crane")):
        names[134], names[517] = cranes
        assert match_class_names(names, classes) == list(range(1000))
