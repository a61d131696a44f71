"""Reference texture transform for tests and benchmarks: the paper's loop over pooling fields."""

import math

import torch
import torch.nn.functional as F


def compute_reference_fields(size, scale, fixation):
    """Return the fields' masks and alpha, with every window evaluated on the whole canvas."""

    def apply_raised_cosine(distance):
        return (1 + torch.cos(2 * math.pi * (distance.abs() - 0.25).clamp(0, 0.5))) / 2

    def resize_windows(windows, size):
        return F.interpolate(windows[:, None], size, mode="bilinear", antialias=True)[:, 0]

    height, width = (2 * round(256 * side / max(size)) for side in size)
    y = torch.arange(height)[:, None] + 0.5 - fixation[1] * height
    x = torch.arange(width) + 0.5 - fixation[0] * width
    radial = (torch.hypot(x, y) / 6).log() / (2 * math.asinh(scale / 2))
    rings = apply_raised_cosine(radial - torch.arange(int(radial.max()) + 2)[:, None, None])
    count = round(4 * math.pi / scale)
    angular = (torch.atan2(y, x) + math.pi) * count / (2 * math.pi) + 0.25
    offsets = angular - torch.arange(count)[:, None, None]
    sectors = apply_raised_cosine((offsets + count / 2) % count - count / 2)
    windows = (sectors[:, None] * rings).flatten(0, 1)
    windows = windows[windows.sum((1, 2)) >= 100]
    masks = resize_windows(torch.cat([1 - windows.sum(0, keepdim=True), windows]), size) > 0.5 / 255
    areas = (resize_windows(windows, (height // 2, width // 2)) > 0.5).sum((1, 2))
    return masks, torch.tanh(0.6405 * (F.pad(areas, (1, 0)) / 3.14).sqrt() * 26 / 512)


def apply_reference_transform(features, noise_features, fields):
    def compute_moments(values):
        variance = values.var(2, keepdim=True) if values.shape[2] > 1 else 0 * values
        return values.mean(2, keepdim=True), (variance + 1e-5).sqrt()

    all_content, all_noise = features.flatten(2), noise_features.flatten(2)
    result = all_content.clone()
    for mask, alpha in zip(fields.masks.flatten(1), fields.alpha.tolist(), strict=True):
        if len(cells := mask.nonzero()[:, 0].to(features.device)):
            content, noise = all_content[:, :, cells], all_noise[:, :, cells]
            (mean, std), (noise_mean, noise_std) = compute_moments(content), compute_moments(noise)
            texture = std * (noise - noise_mean) / noise_std + mean
            result[:, :, cells] = torch.lerp(content, texture, alpha)
    return result.view_as(features)
