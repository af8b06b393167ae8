"""Arrays of pixels: recognising them, describing them for a small model, and showing them."""

import base64
import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from einops import rearrange
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

SIDE = 28
ENLARGED_SIDE = 384
_ORIENTATIONS = 8
_CHANNELS = (1, 3, 4)


def as_pictures(array: NDArray[Any]) -> NDArray[Any] | None:
    """A view `(N, height, width, channels)` with 1 or 3 channels, or None if the rows are not pictures."""
    if array.ndim == 2:
        side = math.isqrt(array.shape[1])
        if side < 8 or side * side != array.shape[1]:
            return None
        array = array.reshape(len(array), side, side)
        if not _is_smooth(array):
            return None
    if array.ndim == 3:
        array = array[..., None]
    if array.ndim != 4:
        return None
    if array.shape[3] not in _CHANNELS:
        array = rearrange(array, "n channel height width -> n height width channel")
    if array.shape[3] not in _CHANNELS or min(array.shape[1:3]) < 8:
        return None
    return array[..., :3]


def _is_smooth(squares: NDArray[Any]) -> bool:
    """Whether an entry resembles those beside and below it, and the one below more than its far cousins.

    The second test tells a flattened picture from a spectrum or a time series of the same length.
    """
    sample = squares[:: max(1, len(squares) // 500)].astype(np.float64)
    if not np.isfinite(sample).all():
        return False
    side = sample.shape[1]
    flat = (sample - sample.mean(0)).reshape(len(sample), -1)
    power, beside, far, below = (
        float(np.mean(flat[:, lag:] * flat[:, : side * side - lag])) for lag in (0, 1, side // 2, side)
    )
    return min(beside, below - far) > 0.2 * power


def describe(pictures: NDArray[Any]) -> Tensor:
    """Local histograms of edge directions and a coarse copy of each picture, about equally weighted."""
    edges, colours = (torch.cat(part) for part in zip(*map(_describe, _batches(pictures)), strict=True))
    for block, weight in ((edges, 1.0), (colours, 0.5)):
        block -= block.mean(0)
        block *= weight * math.sqrt(len(block)) / block.norm().clamp_min(1e-30)
    return torch.cat([edges, colours], 1)


def _batches(pictures: NDArray[Any]) -> Iterator[Tensor]:
    for start in range(0, len(pictures), 256):
        pixels = torch.from_numpy(pictures[start : start + 256].astype(np.float32))
        yield rearrange(pixels, "n height width channel -> n channel height width")


def _describe(pixels: Tensor) -> tuple[Tensor, Tensor]:
    if pixels.shape[2:] != (SIDE, SIDE):
        pixels = F.interpolate(pixels, (SIDE, SIDE), mode="bilinear", antialias=True)
    down, across = torch.gradient(pixels.mean(1), dim=(1, 2))
    angles = torch.arange(_ORIENTATIONS) * (2 * math.pi / _ORIENTATIONS)
    along = across[:, None] * angles.cos()[:, None, None] + down[:, None] * angles.sin()[:, None, None]
    # Only the directions within 45 degrees of an edge's own get a share of it.
    along = (along - math.sqrt(0.5) * torch.hypot(down, across)[:, None]).relu_()
    cells = torch.arange(1.5, SIDE, 4)
    window = torch.exp(-(((torch.arange(SIDE) - cells[:, None]) / 2) ** 2) / 2)
    edges = (window @ along @ window.T).sqrt()
    return edges.flatten(1), F.avg_pool2d(pixels, 2 if pixels.shape[1] == 1 else 4).flatten(1)


def miniatures(pictures: NDArray[Any]) -> NDArray[Any]:
    """Small copies as unit vectors, the same at any brightness and contrast."""
    side = min(SIDE // 2, *pictures.shape[1:3])
    small = torch.cat([F.adaptive_avg_pool2d(pixels, side).flatten(1) for pixels in _batches(pictures)])
    return F.normalize(small - small.mean(1, keepdim=True)).numpy()


def as_image(pixels: NDArray[Any], extent: tuple[float, float] | None = None) -> Image.Image:
    """Values are stretched from `extent`, or from their own range, unless they are a photo's bytes."""
    if pixels.dtype != np.uint8 or pixels.shape[2] == 1:
        values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        low, high = extent or (values.min(), values.max())
        pixels = (255 * (values - low) / (high - low or 1)).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def thumbnail(image: Image.Image | str, side: int = ENLARGED_SIDE) -> str:
    """Shrink `image`, which may be an earlier result, and return it as a `data:` address."""
    if isinstance(image, str):
        picture = Image.open(io.BytesIO(base64.b64decode(image.partition(",")[2])))
        return image if max(picture.size) <= side else thumbnail(picture, side)
    kind = "png" if max(image.size) <= 48 else "jpeg"
    image.thumbnail((side, side))
    encoded = io.BytesIO()
    image.save(encoded, kind, quality=65)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
