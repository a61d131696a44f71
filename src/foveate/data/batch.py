"""A padded batch of images of any sizes, with their boxes and random keys."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from foveate.core import rng
from foveate.core.constants import create_constant
from foveate.core.errors import FoveateError, require
from foveate.data.per_image import PerImageRecord


@dataclass
class Batch(PerImageRecord):
    """Images of any sizes in one zero-padded tensor. Create one with `Batch.of`.

    Args:
        pixels: (N, C, H, W) in [0, 1], with each image at the top left.
        sizes: (N, 2) height and width of each image, in pixels.
        boxes: (N, K, 4) left, top, right and bottom edges in pixels, padded with NaN.
        ids: (N,) int64 identifier of each image, from which `seeded` derives its key.
        keys: (N,) int64 random keys of this forward pass. None samples from system entropy.
        uniform: True if no image is padded. The flag avoids a GPU synchronisation on `sizes`.
    """

    pixels: Tensor
    sizes: Tensor
    boxes: Tensor
    ids: Tensor
    keys: Tensor | None = None
    uniform: bool = False

    @staticmethod
    def of(
        images: "Batch | Tensor | Sequence[Tensor]",
        boxes: Sequence[Tensor] | Tensor | None = None,
        ids: Sequence[int] | None = None,
    ) -> "Batch":
        """Create a batch, or return `images` unchanged if it is one already.

        Args:
            images: An (N, C, H, W) tensor, or N (C, H, W) tensors of any sizes, in [0, 1].
            boxes: For each image, (K, 4) left, top, right and bottom edges in pixels.
            ids: An integer for each image. The default is a hash of its pixels, made unique
                within the batch, so that no two images share random samples.

        Raises:
            FoveateError: If a tensor `images` is not 4-D, or `boxes` does not have length N.
        """
        if isinstance(images, Batch):
            return images
        if isinstance(images, Tensor):
            batch, unpadded = Batch.wrap(images), [images]
        else:
            sizes = torch.tensor([image.shape[1:] for image in images])
            pixels = images[0].new_zeros(len(images), len(images[0]), *sizes.amax(0).tolist())
            for padded, image in zip(pixels, images, strict=True):
                padded[:, : image.shape[1], : image.shape[2]] = image
            uniform = len({image.shape for image in images}) == 1
            batch = replace(Batch.wrap(pixels), sizes=sizes.to(pixels.device), uniform=uniform)
            unpadded = [image[None] for image in images]
        if boxes is not None:
            require(len(boxes) == len(batch), "`boxes` must have one (K, 4) tensor for each image.")
            edges = [torch.as_tensor(image_boxes).float().reshape(-1, 4) for image_boxes in boxes]
            batch.boxes = pad_sequence(edges, True, torch.nan).to(batch.device)
        if ids is None:
            batch.ids = rng.make_keys_unique(torch.cat(list(map(rng.hash_images, unpadded))))
        else:
            batch.ids = torch.tensor(ids, device=batch.device)
        return batch

    @staticmethod
    def wrap(images: "Batch | Tensor") -> "Batch":
        """Wrap an (N, C, H, W) tensor in a forward pass: no pixel is read, and ids are 0 to N-1."""
        if isinstance(images, Batch):
            return images
        if images.ndim != 4:
            raise FoveateError(f"Images must be (N, C, H, W), got {tuple(images.shape)}.")
        count, device = images.shape[0], images.device
        sizes = create_constant(images, images.shape[2:], torch.int64).expand(count, 2)
        boxes = torch.empty(count, 0, 4, device=device)
        return Batch(images, sizes, boxes, torch.arange(count, device=device), uniform=True)

    @property
    def device(self) -> torch.device:
        return self.pixels.device

    def with_pixels(self, pixels: Tensor) -> "Batch":
        return replace(self, pixels=pixels)

    def copied(self) -> "Batch":
        """Return a batch with cloned pixels, which a model may modify in place."""
        return self.with_pixels(self.pixels.clone())

    def with_keys(self, keys: Tensor) -> "Batch":
        return replace(self, keys=keys)

    def seeded(self, seed: int, *purpose: int | str) -> "Batch":
        """Return a batch whose random keys depend only on `ids`, `seed` and `purpose`."""
        return self.with_keys(rng.derive_keys(self.ids, seed, *purpose))

    def draw_keys(self) -> Tensor:
        return rng.generate_keys(self.ids.shape[0], self.device) if self.keys is None else self.keys

    def get_image(self, row: int) -> Tensor:
        height, width = self.sizes[row].tolist()
        return self.pixels[row, :, :height, :width]

    def alone(self, row: int) -> "Batch":
        """Return a batch of the one image at index `row`, without padding."""
        return replace(self[row], pixels=self.get_image(row)[None], uniform=True)

    def tensor(self) -> Tensor:
        """Return the unpadded (N, C, H, W) tensor. Raise `FoveateError` if image sizes differ."""
        if self.uniform or not len(self):
            return self.pixels
        (height, width), *other_sizes = self.sizes.tolist()
        if any(size != [height, width] for size in other_sizes):
            raise FoveateError(
                "The images differ in size, but the model takes a plain tensor. "
                "Wrap it: foveate.Foveated(model, foveate.CenterCrop())."
            )
        is_unpadded = self.pixels.shape[2:] == (height, width)
        return self.pixels if is_unpadded else self.pixels[:, :, :height, :width]

    def inside(self) -> Tensor:
        """Return an (N, 1, H, W) mask that is True on each image and False on its padding."""
        return self.covered_by(self.frames()[:, None])

    def frames(self) -> Tensor:
        """Return the (N, 4) box `(0, 0, width, height)` of each image."""
        return torch.cat([torch.zeros_like(self.sizes), self.sizes.flip(1)], 1).float()

    def covered_by(self, boxes: Tensor) -> Tensor:
        """Return an (N, 1, H, W) mask of the pixels whose centre is in any of (N, K, 4) `boxes`."""
        y, x = (torch.arange(side, device=self.device) + 0.5 for side in self.pixels.shape[2:])
        left, top, right, bottom = boxes[..., None].unbind(2)
        rows, columns = (top <= y) & (y < bottom), (left <= x) & (x < right)
        return (rows[..., None] & columns[..., None, :]).any(1, keepdim=True)

    def noise(self, keys: Tensor) -> Tensor:
        """Sample (N, C, H, W) uniform noise in (-1, 1) from (N,) `keys`, with zeros as padding."""
        if self.uniform:
            values = rng.sample_uniform(keys, *self.pixels.shape[1:])
            return values.mul_(2).sub_(1).to(self.pixels.dtype)
        sizes = self.sizes.tolist()
        noise = torch.zeros_like(self.pixels)
        # Sampling at each image's own size makes its noise independent of the padding.
        for height, width in {tuple(size) for size in sizes}:
            rows = [row for row, size in enumerate(sizes) if size == [height, width]]
            values = rng.sample_uniform(keys[rows], self.pixels.shape[1], height, width)
            noise[rows, :, :height, :width] = values.mul_(2).sub_(1)
        return noise
