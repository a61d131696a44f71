"""Small models and synthetic images with known ground truth."""

from pathlib import Path

import torch
from hypothesis import settings
from torch import nn

from foveate.report.plotting import Plot

STORED_DIRECTORY = Path(__file__).parent / "stored"
COLOURS = ("red", "green", "blue", "grey")
render_plot = Plot._render  # without the reuse that conftest.py adds
PROPERTY_SETTINGS = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def generate_tinted_images(count, seed, size=(16, 16)):
    """Return noisy 8-bit images and labels; the label is the index of the tint in COLOURS."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 4
    tint = torch.eye(4)[labels, :3] * (0.05 + 0.15 * torch.rand(count, 1, generator=generator))
    images = 0.3 + tint[:, :, None, None] + 0.3 * torch.rand(count, 3, *size, generator=generator)
    return (images * 255).round() / 255, labels


def create_small_cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)),
    )


def create_linear_problem(classes=2, shape=(3, 6, 6), count=24, seed=0):
    """Return a linear model, images far enough from 0 and 1 to never clip, and its predictions."""
    generator = torch.Generator().manual_seed(seed)
    images = 0.45 + 0.1 * torch.rand(count, *shape, generator=generator)
    layer = nn.Linear(images[0].numel(), classes).requires_grad_(False)
    layer.weight.copy_(torch.randn(layer.weight.shape, generator=generator))
    layer.bias.copy_(-0.5 * layer.weight.sum(1))
    model = nn.Sequential(nn.Flatten(), layer).eval()
    return model, images, model(images).argmax(1)


def compute_boundary_distances(model, images, labels, norm):
    """Return each image's distance in `norm` to a linear model's nearest decision boundary."""
    logits, weight = model(images), model[1].weight
    gaps = logits.gather(1, labels[:, None]) - logits
    dual = {"linf": 1, "l2": 2, "l1": torch.inf}[norm]
    return (
        (gaps / (weight[labels][:, None] - weight).norm(dual, dim=2)).nan_to_num(torch.inf).amin(1)
    )


class WrappedModel(nn.Module):
    """Computes `after(network(before(images)))`."""

    def __init__(self, network, before=lambda x: x, after=lambda x: x):
        super().__init__()
        self.network, self.before, self.after = network, before, after

    def forward(self, images):
        return self.after(self.network(self.before(images)))


class RecurrentModel(nn.Module):
    """An LSTM over the rows of the images of `create_linear_problem`."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.lstm, self.head = nn.LSTM(18, 8, batch_first=True), nn.Linear(8, 2, bias=False)

    def forward(self, images):
        return self.head(self.lstm(images.transpose(1, 2).flatten(2) - 0.5)[0].mean(1))
