"""The patch certificate. Most tests check soundness: no patch changes a certified prediction."""

from dataclasses import replace
from itertools import combinations_with_replacement, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from toys import PROPERTY_SETTINGS, WrappedModel, create_linear_problem, generate_tinted_images

import foveate
from foveate.certificates.patch.double_masking import certify_label, predict_top_classes
from foveate.certificates.patch.masks import MaskGrid, find_maximal_crops, render_views
from foveate.certificates.patch.queries import MaskPairScores
from foveate.certificates.patch.view_set import ViewSet

VIEW_KINDS = ["crops", "masks", "both"]
VIEW_SETS = st.builds(
    ViewSet,
    views=st.sampled_from(VIEW_KINDS),
    spots=st.integers(2, 3),
    splits=st.integers(0, 1),
    doubt=st.floats(0, 3),
)
reduced_settings = settings(PROPERTY_SETTINGS, max_examples=25)


def rasterize_box(box, height, width):
    mask = torch.zeros(height, width, dtype=torch.bool)
    mask[box[1] : box[3], box[0] : box[2]] = True
    return mask


def create_fake_scores(view_set, classify_view, size=(20, 24), patch=3):
    """Return scores whose logits are a function of the view alone, with no image."""
    grid = MaskGrid(*size, patch, view_set.cells_per_side)
    return MaskPairScores(view_set, grid, lambda views: torch.stack([*map(classify_view, views)]))


def sample_logits(view, seed, classes=5):
    return torch.randn(classes, generator=torch.Generator().manual_seed(hash((view, seed))))


def list_final_scores(scores):
    """Evaluate and refine every query, with no early exit."""
    queries, final_scores = scores.list_initial_queries(), []
    while queries:
        evaluated, queries = scores.evaluate_queries(queries), []
        for score in evaluated:
            if score.excess_margin < 0:
                queries += scores.refine_query(score)
            else:
                final_scores.append(score)
    return final_scores


def compute_margin_table(scores):
    """Return the (cells, cells, classes) margins of every pair of cells."""
    cell_count, final_scores = scores.grid.cells_per_side**2, list_final_scores(scores)
    table = torch.full((cell_count, cell_count, len(final_scores[0].logits)), torch.nan)
    for score in final_scores:
        first, second = (torch.tensor(scores.grid.list_cells(mask)) for mask in score.query.masks)
        table[first[:, None], second] = table[second[:, None], first] = score.margins
    assert not table.isnan().any()
    return table


@PROPERTY_SETTINGS
@given(st.integers(2, 40), st.integers(2, 40), st.data(), st.sampled_from([2, 3, 4, 6, 12]))
def test_every_patch_is_covered_by_a_cell_and_its_enclosing_mask(height, width, data, cells):
    patch = data.draw(st.integers(1, min(height, width) - 1))
    grid, covered = MaskGrid(height, width, patch, cells), set()
    for mask in grid.list_masks(1 if cells % 2 else 2):
        outer = grid.get_box(mask)
        assert min(outer) >= 0
        assert outer[2] <= width
        assert outer[3] <= height
        for cell in mask.split_into(1):
            inner = grid.get_box(cell)
            left, top = max(inner[0], outer[0]), max(inner[1], outer[1])
            right, bottom = min(inner[2], outer[2]), min(inner[3], outer[3])
            covered |= set(product(range(top, bottom - patch + 1), range(left, right - patch + 1)))
    assert covered == set(product(range(height - patch + 1), range(width - patch + 1)))


def test_masks_are_no_larger_than_patchcleanser_masks():
    for masks_per_side, expected_side in ((3, 96), (6, 64)):
        grid = MaskGrid(224, 224, 32, masks_per_side)
        boxes = map(grid.get_box, grid.list_masks(1))
        assert max(box[2] - box[0] for box in boxes) == expected_side


def test_crops_are_the_maximal_rectangles_disjoint_from_the_masks():
    frame, boxes = (0, 0, 7, 6), [(1, 1, 3, 3), (4, 2, 6, 5)]
    rectangles = {
        (left, top, right, bottom): rasterize_box((left, top, right, bottom), 6, 7)
        for left, top, right, bottom in product(range(8), range(7), repeat=2)
        if left < right and top < bottom
    }
    masked = rasterize_box(boxes[0], 6, 7) | rasterize_box(boxes[1], 6, 7)
    crops = {box: pixels for box, pixels in rectangles.items() if not (pixels & masked).any()}
    expected = [a for a in crops if not any(a != b and (crops[b] >= crops[a]).all() for b in crops)]
    assert sorted(find_maximal_crops(frame, boxes)) == sorted(expected)


@pytest.mark.parametrize("view_kind", VIEW_KINDS)
def test_no_view_depends_on_a_masked_pixel(view_kind):
    view_set, image = (
        ViewSet(views=view_kind, splits=1, doubt=1e9),
        torch.rand(3, 21, 26) / 2 + 0.25,
    )
    scores = create_fake_scores(view_set, lambda view: torch.zeros(2), (21, 26), patch=4)
    queries = scores.list_initial_queries()
    while queries:
        for query in queries:
            masked = sum(rasterize_box(scores.grid.get_box(m), 21, 26) for m in query.masks) > 0
            views, pixels = scores.list_views(query), image.clone().requires_grad_()
            rendered = render_views(pixels, views)
            (gradient,) = torch.autograd.grad((rendered * torch.rand_like(rendered)).sum(), pixels)
            assert not gradient[:, masked].any()
            assert gradient.any()
            assert torch.equal(render_views(image.masked_fill(masked, torch.nan), views), rendered)
        ambiguous = [s for s in scores.evaluate_queries(queries[::4]) if s.excess_margin < 0]
        queries = [query for score in ambiguous for query in scores.refine_query(score)]


@reduced_settings
@given(VIEW_SETS, st.integers(0, 99), st.floats(0, 5), st.integers(1, 3), st.integers(1, 9))
def test_lazy_searches_match_exhaustive_evaluation(view_set, seed, bias, top_k, batch_size):
    def create_scores():
        offset = bias * torch.eye(5)[0]
        return create_fake_scores(view_set, lambda view: sample_logits(view, seed) + offset)

    table, unmasked_logits = compute_margin_table(create_scores()), sample_logits((), seed)
    robust_margins = table.amin(1).amax(0)
    actual = predict_top_classes(create_scores(), unmasked_logits, top_k, batch_size)
    if top_k == 1:
        expected = (robust_margins if robust_margins.max() > 0 else unmasked_logits).argmax()
        assert actual == [int(expected)]
    else:
        assert actual == robust_margins.topk(top_k).indices.tolist()
    gap = (table[..., 0].amin(1) - table[..., 1:].amax(1).topk(top_k).values[:, -1]).min()
    if abs(gap) > 0.01:
        assert certify_label(create_scores(), 0, top_k, batch_size).is_certified == (gap > 0)


@pytest.mark.parametrize("top_k", [1, 2])
def test_a_patch_that_controls_every_view_containing_it_changes_no_certified_label(top_k):
    """This attacker is stronger than any real patch, and often succeeds on uncertified images."""
    view_set, outcomes = ViewSet(spots=2, splits=1, doubt=1.5), []
    for seed in range(8):

        def classify_clean(view, seed=seed):
            return sample_logits(view, seed, 8) + (1 + seed / 3) * torch.eye(8)[0]

        certificate = certify_label(create_fake_scores(view_set, classify_clean), 0, top_k, 8)
        for top, left in [(0, 0), (7, 8), (10, 14), (17, 8), (8, 21)]:
            patch = rasterize_box((left, top, left + 3, top + 3), 20, 24)

            def classify_patched(view, patch=patch, seed=seed):
                visible_patch = rasterize_box(view.box, 20, 24) & patch
                for box in view.masked_boxes:
                    visible_patch &= ~rasterize_box(box, 20, 24)
                if not visible_patch.any():
                    return classify_clean(view)
                targets = torch.eye(8)[1:].sum(0) if top_k > 1 else sample_logits((), seed, 8)
                return 50 * targets - 500 * torch.eye(8)[0]

            scores = create_fake_scores(view_set, classify_patched)
            top_classes = predict_top_classes(scores, -torch.eye(8)[0], top_k, 8)
            outcomes.append((certificate.is_certified, 0 in top_classes))
    assert set(outcomes) == {(True, True), (False, True), (False, False)}


def test_a_margin_within_tolerance_of_its_threshold_must_be_correct_refined_or_not():
    view_set = ViewSet(views="masks", spots=2, splits=1, doubt=1)

    def is_certified(initial_margin, refined_margin):
        def classify_view(view):
            return torch.tensor([refined_margin if view.is_mirrored else initial_margin, 0.0])

        return certify_label(create_fake_scores(view_set, classify_view), 0, 1, 8).is_certified

    assert is_certified(1.01, -9)
    assert not is_certified(1.00001, -9)
    assert is_certified(-0.99, 9)
    assert not is_certified(-0.99999, 9)


class BrightestChannel(nn.Module):
    """Classifies by mean colour, but one bright pixel dominates, so any patch fools it."""

    def forward(self, images):
        return 40 * images.mean((2, 3)) + 30 * (images.amax((2, 3)) - 0.9).clamp_min(0) * 10


@pytest.mark.parametrize("view_kind", VIEW_KINDS)
def test_certified_labels_hold_at_every_patch_position(view_kind):
    images, labels = (tensor[:3] for tensor in generate_tinted_images(4, seed=1, size=(10, 12)))
    model = foveate.PatchProof(BrightestChannel(), patch=3, views=view_kind, splits=1)
    certified = model.certify(images, labels)
    assert certified.any()
    for image, label in zip(images[certified][:2], labels[certified][:2], strict=True):
        patched, color = image.repeat(8 * 10, 1, 1, 1), torch.eye(3)[(label + 1) % 3, :, None, None]
        for index, (top, left) in enumerate(product(range(8), range(10))):
            patched[index, :, top : top + 3, left : left + 3] = color
        assert (BrightestChannel()(patched).argmax(1) != label).all()
        assert (model(patched).argmax(1) == label).all()


def test_masks_without_splits_certify_exactly_two_mask_correctness(trained_problem):
    network, images, labels = trained_problem
    expected, spans = torch.ones(len(images), dtype=torch.bool), [(0, 6), (4, 11), (9, 16)]
    for pair in combinations_with_replacement(product(spans, spans), 2):
        masked = images.clone()
        for (top, bottom), (left, right) in pair:
            masked[:, :, top:bottom, left:right] = 0.5
        expected &= network(masked).argmax(1) == labels
    actual = foveate.PatchProof(network, patch=3, views="masks", splits=0).certify(images, labels)
    assert torch.equal(actual, expected)
    assert 0 < expected.sum() < len(images)


def test_refinement_certifies_more_and_the_attack_fools_only_uncertified_images(trained_problem):
    network, images, labels = trained_problem[0], trained_problem[1][:24], trained_problem[2][:24]
    coarse = foveate.PatchProof(network, 4, views="masks", spots=2, splits=0)
    refined = foveate.PatchProof(network, 4, spots=2, splits=1)
    certified = refined.certify(images, labels)
    result = foveate.Patch(4, effort="quick")(refined, images, labels)
    assert certified.sum() > coarse.certify(images, labels).sum()
    assert not result.fooled[certified].any()
    assert "fooled" in result.status


def test_scores_and_gradients_equal_the_networks_where_the_prediction_is_unchanged(trained_problem):
    network, images = trained_problem[0], trained_problem[1][:6].clone().requires_grad_()
    actual, expected = foveate.PatchProof(network, patch=3)(images), network(images).log_softmax(1)
    unchanged = actual.argmax(1) == expected.argmax(1)
    assert unchanged.sum() >= 4
    torch.testing.assert_close(actual[unchanged], expected[unchanged])
    torch.testing.assert_close(
        *(torch.autograd.grad(scores[unchanged, 0].sum(), images) for scores in (actual, expected))
    )


def test_output_is_unchanged_by_training_mode_autocast_and_padding(trained_problem):
    model, images = foveate.PatchProof(trained_problem[0], patch=3), trained_problem[1][:4]
    expected = model(images)
    try:
        with torch.autocast("cpu"):
            assert torch.equal(model.train()(images), expected)
    finally:
        model.eval()
    padded = foveate.Batch.of([*images, torch.rand(3, 20, 18)])
    assert torch.equal(model(padded)[:4], expected)


def test_wrapping_a_loaded_model_is_deterministic(classifier, trained_problem):
    assert not foveate.Runner(foveate.PatchProof(classifier, patch=3), trained_problem[1]).is_random


def test_export_is_rejected(trained_problem, tmp_path):
    with pytest.raises(foveate.FoveateError, match="fixed graph"):
        foveate.export(
            foveate.PatchProof(trained_problem[0], patch=3), tmp_path / "model.pt2", size=16
        )


def test_a_nan_patch_does_not_change_a_certified_label():
    images, labels = (tensor[1:2] for tensor in generate_tinted_images(4, seed=1, size=(10, 12)))
    model = foveate.PatchProof(BrightestChannel(), patch=3)
    assert model.certify(images, labels).all()
    images[:, :, 4:7, 4:7] = torch.nan
    assert model(images).argmax(1) == labels


class StatefulModel(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network
        self.register_buffer("call_count", torch.zeros(()))

    def forward(self, images):
        self.call_count += 1
        return self.network(images) * self.call_count


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda net: foveate.Foveated(net, foveate.RandomCrop()), "random"),
        (lambda net: WrappedModel(net, lambda x: x + 1e-3 * torch.randn_like(x)), "random"),
        (StatefulModel, "keeps state"),
        (lambda net: WrappedModel(net, lambda x: x - x.mean(0) + 0.5), "batch"),
        (lambda net: WrappedModel(net, after=lambda y: y * (1 + 1e-3 * (len(y) > 2))), "batch"),
        (lambda net: nn.Sequential(nn.Flatten(), nn.Linear(768, 4)).bfloat16(), "float32"),
    ],
)
def test_a_model_that_violates_the_assumptions_is_rejected(trained_problem, create_model, message):
    with pytest.raises(foveate.FoveateError, match=message):
        foveate.PatchProof(create_model(trained_problem[0]), patch=3).certify(*trained_problem[1:])


@pytest.mark.parametrize(
    "settings",
    [{"patch": 0}, {"patch": 2.5}, {"patch": 16}, {"views": "all"}, {"splits": 9}, {"top_k": 4}],
)
def test_invalid_settings_are_rejected(trained_problem, settings):
    with pytest.raises(foveate.FoveateError):
        foveate.PatchProof(trained_problem[0], **{"patch": 3} | settings).certify(
            *trained_problem[1:]
        )


def test_fitting_certifies_no_fewer_images_and_does_not_modify_the_original(trained_problem):
    network, images, labels = trained_problem[0], trained_problem[1][:12], trained_problem[2][:12]
    original = foveate.PatchProof(network, patch=4, splits=1)
    fitted = original.fitted(images, labels, passes=1e4)
    assert original.view_set == ViewSet(splits=1) != fitted.view_set
    assert fitted.certify(images, labels).sum() >= original.certify(images, labels).sum()


@pytest.mark.parametrize("top_k", [1, 3])
def test_no_prediction_exceeds_max_passes(top_k):
    """Tiny margins force the refinement of every pair, which is a patch's worst case."""
    network, batch_sizes = create_linear_problem(classes=5, shape=(1, 24, 20))[0], []
    ambiguous = WrappedModel(network, after=lambda y: batch_sizes.append(len(y)) or 1e-3 * y)
    foveate.PatchProof(ambiguous, patch=3, top_k=top_k)(torch.rand(1, 1, 24, 20))
    assert sum(batch_sizes) <= 1000


@reduced_settings
@given(VIEW_SETS, st.integers(50, 1200), st.integers(8, 40), st.integers(8, 40))
def test_all_planned_views_fit_in_max_passes(view_set, max_passes, height, width):
    view_set = replace(view_set, max_passes=max_passes, doubt=1e9)
    scores = create_fake_scores(view_set, lambda view: torch.zeros(2), (height, width))
    list_final_scores(scores)
    assert len(scores.cache) < max_passes


def test_the_default_plan_reaches_6_masks_per_side_and_the_unlimited_plan_12():
    grid = MaskGrid(224, 224, 32, 12)
    assert ViewSet().plan_view_specs(grid)[-1].mask_sides == (2, 2)
    assert ViewSet(max_passes=None).plan_view_specs(grid)[-1].mask_sides == (1, 1)
    with pytest.raises(foveate.FoveateError, match="take 1,226 passes"):
        ViewSet(spots=7, splits=0).plan_view_specs(MaskGrid(224, 224, 32, 7))
