"""Any CNN with the texture transform after one of its layers, and its colour-matched noise."""

import difflib
from contextlib import suppress

import torch
from torch import Tensor, nn

from foveate.core import rng
from foveate.core.errors import require
from foveate.core.tracing import is_traced
from foveate.data.batch import Batch
from foveate.foveations.texture.transform import TextureTransform
from foveate.modules.logits import BatchModule, compute_logits
from foveate.modules.modes import use_eval_mode


class _StopForward(Exception):
    """Ends the noise image's forward pass at the transformed layer."""


class TexturedModel(BatchModule):
    """Each pass samples colour-matched noise and encodes it with the layers up to `after`.

    The model is therefore random in evaluation mode too, unless the transform's control is "fixed".
    """

    def __init__(self, network: nn.Module, after: str, transform: TextureTransform) -> None:
        super().__init__()
        names = [name for name, _ in network.named_modules() if name]
        similar = ", ".join(difflib.get_close_matches(after, names, n=5, cutoff=0))
        require(after in names, f"The model has no layer {after!r}. It has {similar}, ...")
        self.network, self.after, self.transform = network, after, transform
        self.training = network.training

    @torch.compiler.disable
    def forward(self, images: Batch | Tensor) -> Tensor:
        images = Batch.wrap(images)
        pixels = images.tensor()
        keys = self.transform.keys_for(pixels, images.keys)
        noise = rng.sample_normal(rng.derive_keys(keys, "texture"), *pixels.shape[1:])
        noise = match_colors(noise.to(pixels.dtype).expand_as(pixels), pixels)
        feature_maps: list[Tensor] = []  # the image's, then the noise's

        def apply_transform(layer: nn.Module, inputs: object, features: Tensor) -> Tensor:
            feature_maps.append(features)
            if len(feature_maps) == 2:
                if is_traced():  # the rest of the noise's pass is eliminated as dead code
                    return features
                raise _StopForward
            require(len(feature_maps) == 1, f"Layer {self.after!r} runs more than once per pass.")
            noise_images = Batch.wrap(torch.empty_like(pixels).copy_(noise))
            # Evaluation mode keeps the noise out of the batch norm statistics.
            with suppress(_StopForward), use_eval_mode(self.network):
                compute_logits(self.network, noise_images, self.output_cache)
            return self.transform(*feature_maps, keys)

        with self.network.get_submodule(self.after).register_forward_hook(apply_transform):
            logits = compute_logits(self.network, images, self.output_cache)
        require(feature_maps, f"Layer {self.after!r} is not called in the forward pass.")
        return logits


def match_colors(noise: Tensor, images: Tensor) -> Tensor:
    """Whiten each NCHW `noise` sample and give it the colour statistics of its image."""
    count, channels = images.shape[:2]
    with torch.autocast(images.device.type, enabled=False):
        values = torch.cat([images, noise]).flatten(2)
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        mean = values.mean(2, keepdim=True)
        centered = values - mean
        # A grey image's correlation matrix is nearly singular, so use float64, which MPS lacks.
        centered64 = (centered.cpu() if images.device.type == "mps" else centered).double()
        scatter = centered64 @ centered64.mT
        std = (scatter.diagonal(dim1=1, dim2=2) / max(1, values.shape[2] - 1) + 1e-12).sqrt()
        identity = torch.eye(channels, dtype=scatter.dtype, device=scatter.device)
        root, inverse_root = _compute_roots(scatter / (std[:, :, None] * std[:, None]) + identity)
        mixing = std[:count, :, None] * (root[:count] @ inverse_root[count:]) / std[count:, None]
        matched = mixing.to(values.dtype).to(values.device) @ centered[count:] + mean[:count]
    return matched.view(images.shape).to(images.dtype)


def _compute_roots(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the square roots of positive definite 1 x 1 or 3 x 3 `matrices`, and their inverses.

    The Cayley-Hamilton theorem gives them from the invariants. An eigendecomposition would have no
    gradient at repeated eigenvalues, which every grey image has.
    """
    if matrices.shape[1] == 1:
        return matrices.sqrt(), matrices.rsqrt()
    square, (first, second, third) = matrices @ matrices, matrices.unbind(1)
    trace = torch.einsum("nii->n", matrices)[:, None, None]
    minors = (trace**2 - torch.einsum("nii->n", square)[:, None, None]) / 2
    root_determinant = (first * torch.linalg.cross(second, third)).sum(1).sqrt()[:, None, None]
    root_trace = (trace + 2 * minors.sqrt()).sqrt()
    for _ in range(7):  # each iteration divides the error by at least 9
        root_minors = torch.addcmul(minors, root_determinant, root_trace, value=2).sqrt()
        root_trace = torch.add(trace, root_minors, alpha=2).sqrt()
    identity = torch.eye(3, dtype=matrices.dtype, device=matrices.device)
    root = (trace + root_minors) * matrices - square + root_trace * root_determinant * identity
    root = root / (root_trace * root_minors - root_determinant)
    return root, (matrices - root_trace * root + root_minors * identity) / root_determinant
