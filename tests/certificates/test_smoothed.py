"""Randomised smoothing: the confidence bound, the noise and the smoothed classifier."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from toys import (
    COLOURS,
    WrappedModel,
    compute_boundary_distances,
    create_linear_problem,
    generate_tinted_images,
)

import foveate
from foveate.certificates.smoothing import SequentialTest, sample_noisy_copies


def create_bernoulli_sampler(probability, seed):
    generator = np.random.default_rng(seed)
    return lambda indices: np.array(generator.binomial(len(indices), probability))


def test_radii_are_tight_lower_bounds_on_a_linear_models_margin():
    model, images, labels = create_linear_problem(count=12)
    true_radii = compute_boundary_distances(model, images, labels, "l2")
    sigma = float(true_radii.max()) / 2
    radii = foveate.Smoothed(model, sigma).certify(images, labels, seed=0)
    assert (radii <= true_radii).all()
    assert (radii > true_radii - 0.15 * sigma).all()


def test_a_wrong_label_has_zero_radius_and_labels_default_to_the_prediction():
    model, images, labels = create_linear_problem(count=6)
    smoothed = foveate.Smoothed(model, 0.01)
    assert not smoothed.certify(images, 1 - labels, seed=0).any()
    assert torch.equal(smoothed.certify(images, seed=0), smoothed.certify(images, labels, seed=0))


@pytest.mark.parametrize("radius", [0, 1, 2])
def test_the_bound_fails_with_probability_at_most_alpha(radius):
    """The true radius equals the requested one, the worst case for early stopping."""
    test = SequentialTest(1, (radius,), alpha=0.2, max_samples=20_000)
    samplers = (create_bernoulli_sampler(stats.norm.cdf(radius), seed) for seed in range(1000))
    error_count = sum(test.compute_bound(0, sampler).radius > radius for sampler in samplers)
    assert 0 < error_count <= 200


def test_sequential_sampling_matches_a_fixed_count_with_a_tenth_of_the_samples():
    radii, true_radii = np.array([0, 0.5, 1, 1.5, 2]), np.linspace(-1, 4, 1500)
    test, probabilities = SequentialTest(1, tuple(radii), alpha=0.001), stats.norm.cdf(true_radii)
    bounds = [
        test.compute_bound(0, create_bernoulli_sampler(probability, seed))
        for seed, probability in enumerate(probabilities)
    ]
    successes = np.random.default_rng(0).binomial(100_000, probabilities)
    fixed_sample_radii = stats.norm.ppf(stats.beta.ppf(0.001, successes, 100_000 - successes + 1))
    sequential_radii = np.array([bound.radius for bound in bounds])
    expected = (fixed_sample_radii[:, None] > radii).mean(0)
    actual = (sequential_radii[:, None] > radii).mean(0)
    assert np.abs(actual - expected).max() < 0.01
    assert np.mean([bound.sample_count for bound in bounds]) < 10_000


def test_predict_abstains_on_the_decision_boundary_and_on_nan_logits():
    model, images, labels = create_linear_problem(count=4)
    assert torch.equal(foveate.Smoothed(model, 0.005).predict(images, seed=0), labels)
    boundary = torch.full_like(images, 0.5)
    assert (foveate.Smoothed(model, 0.1).predict(boundary, most=2000, seed=0) == -1).all()
    nan_model = WrappedModel(model, after=lambda logits: logits * math.nan)
    assert (foveate.Smoothed(nan_model, 0.1).predict(images, seed=0) == -1).all()


def test_noise_is_gaussian_and_leaves_the_padding_zero():
    images = foveate.Batch.of([torch.full((3, 40, 50), 0.9), torch.zeros(3, 20, 20)]).seeded(0)
    copies = sample_noisy_copies(images, 0.25, range(3))
    noise = torch.stack([copies.get_image(row) - 0.9 for row in range(3)]).flatten(1)
    assert stats.kstest(noise.flatten(), stats.norm(0, 0.25).cdf).pvalue > 0.01
    assert noise.corrcoef().triu(1).abs().max() < 0.05
    assert not copies.pixels[3:, :, 20:].any()
    last_copy = sample_noisy_copies(images.alone(1), 0.25, range(2, 3))
    assert torch.equal(last_copy.pixels[0], copies.get_image(5))


def test_randomness_shared_across_a_batch_is_not_counted_as_independent_samples():
    model, images, labels = create_linear_problem(count=4)
    random_sign = WrappedModel(
        model, after=lambda logits: logits * (1 if torch.rand(()) < 0.5 else -1)
    )
    assert not foveate.Smoothed(random_sign, 1e-3).certify(images, labels, most=200, seed=0).any()


def test_a_smoothed_foveation_is_a_random_module_that_can_be_attacked(classifier, trained_problem):
    _, images, labels = trained_problem
    smoothed = foveate.Smoothed(foveate.Foveated(classifier, foveate.RandomCrop()), 0.05, samples=8)
    scores = smoothed(images)
    assert (scores.argmax(1) == labels).float().mean() > 0.8
    torch.testing.assert_close(scores.exp().sum(1), torch.ones(len(images)))
    assert not torch.equal(scores, smoothed(images))
    assert foveate.PGD(2, norm="l2")(smoothed, images[:8], labels[:8]).fooled.all()


def test_training_with_noise_raises_smoothed_accuracy(training_directory, tmp_path):
    images, labels = generate_tinted_images(48, seed=2, size=(16, 16))

    def count_correct(sigma):
        settings = {"preset": "small", "width": 0.25, "input_size": 16, "batch_size": 16}
        run = foveate.train(
            training_directory, out=tmp_path / str(sigma), epochs=12, sigma=sigma, **settings
        )
        model = foveate.load_model(run.folder)
        targets = torch.tensor([model.classes.get_index(COLOURS[label]) for label in labels])
        return (foveate.Smoothed(model, 0.25).predict(images, most=100, seed=0) == targets).sum()

    with_noise, without_noise = count_correct(0.25), count_correct(0)
    assert with_noise > without_noise + 5
