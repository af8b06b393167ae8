"""Opening pictures, from files or from their bytes."""

import io
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from exgrad.errors import ExgradError
from exgrad.mislabel.features.examples import Pictures
from exgrad.mislabel.features.pictures import SIDE, as_image
from exgrad.mislabel.files.refusals import reading

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
ENDINGS = tuple(".jpg .jpeg .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm .avif".split())  # noqa: SIM905
_DARK = 64  # below this, the high byte of 16 bits holds too little of a picture
_DETAIL = 384  # JPEGs are decoded at a reduced size, but no smaller than this


def load_images(sources: pd.Series) -> Pictures:
    """From files or bytes, by their names."""
    pixels = np.empty((len(sources), SIDE, SIDE, 3), np.uint8)
    deep: dict[int, Image.Image] = {}  # of more than 8 bits, which Pillow would clip, not scale
    low, high, integers = 0.0, 0.0, False
    brightest = {}  # of colour pictures with 16 bits, of which Pillow reads the high 8
    for row, (name, source) in enumerate(sources.items()):
        image = _open(source, name, 2 * SIDE)
        if image.info.get("cut"):
            brightest[name] = np.asarray(image).max()
        if image.mode != "RGB":
            integers |= image.mode != "F"
            values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
            low, high = min(low, float(values.min())), max(high, float(values.max()))
            deep[row] = Image.fromarray(values).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        else:
            pixels[row] = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    if max(brightest.values(), default=255) < _DARK:
        raise ExgradError(
            f"Colour pictures of 16 bits, such as {next(iter(brightest))!r}, can only be read by their high 8 bits, "
            "which these hardly use. Scale them to the full range, or save them with 8 bits."
        )
    # One scale for all keeps their contrast against each other. Beside 8-bit pictures, 65,535 is white.
    extent = low, max(high, 65535 * (integers and len(deep) < len(sources)))

    def in_colour(image: Image.Image) -> Image.Image:
        return image if image.mode == "RGB" else as_image(np.asarray(image)[..., None], extent).convert("RGB")

    for row, image in deep.items():
        pixels[row] = np.asarray(in_colour(image))
    return Pictures(
        pixels[..., :1] if (pixels == pixels[..., :1]).all() else pixels,
        original=lambda row: in_colour(_open(sources.iloc[row], sources.index[row], _DETAIL)),
        names=sources.index.tolist(),
    )


def _open(source: Path | bytes, name: str, side: int) -> Image.Image:
    """Upright and, unless it has more than 8 bits, in RGB, on white where it is transparent."""
    subject, content = (source, source) if isinstance(source, Path) else (repr(name), io.BytesIO(source))
    with reading(subject, "read as an image", "Replace or remove it, or scale it down if it is too large."):
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        with Image.open(content, formats=FORMATS) as file:
            cut = any(";16" in str(tile.args) for tile in file.tile) and file.format != "BMP"
            file.draft(None, (side, side))
            image = ImageOps.exif_transpose(file)
    if image.mode[0] in "IF":
        return image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info["cut"] = cut
    return image
