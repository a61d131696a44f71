"""The reproductions reject invalid arguments before they read data or create the run directory."""

import pytest

import foveate


@pytest.mark.parametrize(
    ("study", "arguments", "message"),
    [
        (foveate.reproduce_crops, {"only": ["norms", "x"]}, "`only` must be one of minimum, .*'x'"),
        (foveate.reproduce_texture, {"preset": "x"}, "`preset` must be one of paper, small"),
        (foveate.reproduce_texture, {"variants": ["ftt", "x"]}, "must be one of control, .*'x'"),
        (foveate.reproduce_texture, {"seeds": 0}, "`seeds` must be positive, got 0"),
    ],
)
def test_invalid_argument_is_rejected(study, arguments, message, tmp_path):
    with pytest.raises(foveate.FoveateError, match=message):
        study(tmp_path / "missing", out=tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()
