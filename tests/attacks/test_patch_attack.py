"""The patch threat and the patch attack."""

import json
from itertools import product

import numpy as np
import pytest
import torch
from cli_helpers import run_cli
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from toys import PROPERTY_SETTINGS, WrappedModel, create_linear_problem

import foveate


def list_windows(height, width, side):
    for top, left in product(range(max(1, height - side + 1)), range(max(1, width - side + 1))):
        yield ..., slice(top, top + side), slice(left, left + side)


@PROPERTY_SETTINGS
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 10), st.integers(0, 99))
def test_projection_keeps_the_square_with_the_most_change(height, width, side, seed):
    source, pixels = torch.rand(
        2, 3, 2, height, width, generator=torch.Generator().manual_seed(seed)
    )
    threat, change = foveate.AnyPatch(side), (pixels - source).abs()
    projected = threat.project(pixels.clone(), source)
    expected = torch.stack(
        [change[window].sum((1, 2, 3)) for window in list_windows(height, width, side)]
    ).amax(0)
    torch.testing.assert_close((projected - source).abs().sum((1, 2, 3)), expected)
    assert threat.contains(projected, source).all()
    assert threat.contains(pixels, source).all() == (side >= max(height, width))


def test_patch_size_spans_all_changed_pixels():
    delta = torch.zeros(2, 3, 9, 9)
    delta[0, 0, 1, 2] = delta[0, 2, 3, 7] = 1e-6
    assert foveate.AnyPatch().size(delta).tolist() == [6, 0]


def test_a_linear_model_is_fooled_wherever_some_patch_could():
    model, images, labels = create_linear_problem(shape=(3, 8, 8), count=40)
    images = images + 0.03 * (model[1].weight[labels] - model[1].weight[1 - labels]).view_as(images)
    slope = (model[1].weight[labels] - model[1].weight[1 - labels]).view_as(images)
    gain = slope * (images - (slope < 0).float())
    max_gains = torch.stack([gain[window].sum((1, 2, 3)) for window in list_windows(8, 8, 2)]).amax(
        0
    )
    margins = (model(images) * (2 * nn.functional.one_hot(labels) - 1)).sum(1)
    result = foveate.Patch(size=2)(model, images, labels)
    assert torch.equal(result.fooled, max_gains > margins)
    assert 0 < result.fooled.sum() < 40
    assert result.norms.max() == 2


def test_patch_stays_inside_the_mask_and_the_unpadded_image(classifier, trained_problem):
    images = [trained_problem[1][0], trained_problem[1][1][:, :12, :10]]
    model = foveate.Foveated(classifier, foveate.CenterCrop())
    result = foveate.Patch(8)(model, images, [0, 1], mask=torch.arange(16).expand(16, 16) >= 4)
    delta = result.images.pixels - foveate.Batch.of(images).pixels
    assert result.fooled.all()
    assert not delta[..., :4].any()
    assert not delta[1, :, 12:].any()
    assert not delta[1, :, :, 10:].any()


def test_audit_reports_the_patch_threat(photo_directory, model_options, tmp_path):
    options = "--foveation", "none", "--foveation", "random-crop", "--effort", "quick"
    process = run_cli(
        "audit", photo_directory, *model_options, *options, "--patch", 8, "--out", tmp_path / "run"
    )
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    rows = {(row["foveation"], row["attacker"]): row["accuracy"] for row in summary["rows"]}
    assert rows["none", "adaptive"] == 0 < rows["none", "clean"]
    assert ("none", "minimal") not in rows
    assert "adaptive 8 px" in process.stdout
    assert "after preprocessing to 16 x 16 px" in process.stdout
    assert "Square" not in (tmp_path / "run/paper/methods.md").read_text()


def test_saved_examples_differ_in_one_square(photo_directory, model_options, tmp_path):
    assert not run_cli(
        "attack", photo_directory, *model_options, "--patch", 8, "--out", tmp_path / "run"
    ).returncode
    files = list((tmp_path / "run/images").rglob("*.png"))
    assert len(files) == 12
    for file in files:
        clean = foveate.read_image(str(file).replace("run/images", "run/resized"))
        assert foveate.AnyPatch().size((foveate.read_image(file) - clean)[None]) <= 8


@pytest.mark.parametrize("options", [("--patch", 0), ("--patch", 8, "--eps", "1/255")])
def test_invalid_patch_options_are_rejected(photo_directory, model_options, options):
    process = run_cli("audit", photo_directory, *model_options, *options)
    assert process.returncode == 1
    assert "patch" in process.stderr


class HiddenTrigger(nn.Module):
    """Class 1 needs nine white pixels at `corner`, where the clean gradient is smallest."""

    def __init__(self, corner):
        super().__init__()
        self.top, self.left = corner

    def forward(self, images):
        square = images[:, 0, self.top : self.top + 3, self.left : self.left + 3]
        distractor = 0.01 * (images.sum((1, 2, 3)) - square.sum((1, 2)))
        wrong_logit = distractor + 10 * square.mean((1, 2)) ** 12
        return torch.stack([torch.full_like(wrong_logit, 8), wrong_logit], 1)


@pytest.mark.parametrize("corner", [(0, 0), (5, 8), (8, 3), (11, 11)])
def test_a_position_that_the_clean_gradient_hides_is_found(corner):
    result = foveate.Patch(3)(HiddenTrigger(corner), torch.full((1, 1, 14, 14), 0.3), [0])
    assert result.fooled.all()
    assert not result.failed_checks


def compute_brightness(images):
    """Return logits of the mean. A white 4 px patch raises it by 0.056, and a 1 px one by 0.003."""
    return 100 * (images.mean((1, 2, 3)) - 0.52)[:, None] * torch.tensor([-1.0, 1])


def compute_in_numpy(images):
    means = images.detach().numpy().mean((1, 2, 3))
    return torch.from_numpy(100 * (means - 0.52)[:, None] * np.float32([-1, 1]))


DEFENCES = {
    "linear": lambda: foveate.PatchProof(compute_brightness, patch=1, splits=0),
    "NumPy": lambda: foveate.PatchProof(compute_in_numpy, patch=1, splits=0),
    "behind preprocessing": lambda: WrappedModel(DEFENCES["linear"](), before=lambda x: x.flip(3)),
}


@pytest.mark.parametrize("defence", DEFENCES)
def test_a_patch_larger_than_the_defended_size_fools_the_defence(defence):
    model, images = DEFENCES[defence](), torch.full((2, 1, 12, 12), 0.5)
    assert not foveate.Patch(1, effort="quick")(model, images, [0, 0]).fooled.any()
    assert foveate.Patch(4, effort="quick")(model, images, [0, 0]).fooled.all()


def test_success_of_only_the_random_search_fails_the_gradient_free_check():
    result = foveate.Patch(4, effort="quick")(
        compute_in_numpy, torch.full((3, 1, 12, 12), 0.5), [0] * 3
    )
    assert result.fooled.all()
    assert "gradient-free" in result.failed_checks
