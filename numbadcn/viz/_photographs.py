"""Reads photographs as people save them."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

from numbadcn._geometry import whole_number

LONGEST_SIDE = 2048  # the offsets take 72 bytes a pixel, and the figure shows far less than this


def _levels(file: Any) -> tuple[int, int]:
    """Black and white, in a grey picture of 9 to 16 bits. Wider integers and floats have no fixed range: (0, 0)."""
    if file.format != "TIFF":
        return 0, 65535 * (file.mode.startswith("I;16") or (file.mode == "I" and file.format in ("PNG", "PPM")))
    white = 2 ** file.tag_v2[TiffImagePlugin.BITSPERSAMPLE][0] - 1 if file.mode.startswith("I;16") else 0
    return (white, 0) if file.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0 else (0, white)


def read(path: Path | None, longest_side: int = LONGEST_SIDE) -> tuple[np.ndarray, str]:
    """The picture as (H, W, 1 or 3) float32 in [0, 1], upright and on white, and a line about it."""
    from matplotlib import cbook

    path = path or Path(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as file,
        ):
            black, white = _levels(file)
            image = ImageOps.exif_transpose(file)
    except Image.UnidentifiedImageError:
        raise ValueError(f"{path} is not an image in a format that can be read, such as JPEG or PNG") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None

    remark = f"{path.name}, {image.width}x{image.height}"
    deep, grey = image.mode.startswith(("I", "F")), Image.getmodebase(image.mode) == "L"
    if deep:
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        peak = float(np.abs(values).max()) or 1
        scaled = values / peak if black == white else (values - black) / (white - black)
        image = Image.fromarray(np.where(values == image.info.get("transparency", np.nan), np.float32(1), scaled))
    else:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if grey else "RGB")
    if max(image.size) > longest_side:
        image.thumbnail((longest_side, longest_side))
        remark += f", scaled to {image.width}x{image.height}"
    picture = np.atleast_3d(np.asarray(image, np.float32))
    return picture / (1 if deep else 255), remark


def read_image(path: str | os.PathLike[str] | None = None, *, longest_side: int = LONGEST_SIDE) -> np.ndarray:
    """A picture file of any kind as (H, W, 3) float32 in [0, 1]: upright, on white, and reduced whole to fit.

    With no `path` it is the photograph of Grace Hopper that ships with matplotlib.
    """
    path = None if path is None else Path(path).expanduser()
    picture, _ = read(path, whole_number("longest_side", longest_side, least=1))
    return picture.repeat(3 // picture.shape[2], axis=2).clip(0, 1)
