"""Reads photographs as people save them."""

import os
import threading
import warnings
from pathlib import Path
from typing import BinaryIO

import numpy as np
from matplotlib import cbook
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, TiffImagePlugin

from numbadcn.core.geometry import whole_number

LONGEST_SIDE = 2048  # the offsets take 72 bytes a pixel, and the figure shows far less than this

_MOST_PIXELS = 2**29  # of a JPEG. The largest cameras give 400 million
_MOST_PIXELS_PER_BYTE = 512  # a JPEG needs at least one bit for each block of 8x8
_DRAFTED_PIXELS = 2**26  # a larger JPEG is reduced as it is decoded
_ON_ITS_SIDE = 5, 6, 7, 8  # the orientations that swap width and height
_BY_WAY_OF = {"La": "LA", "HSV": "RGB", "LAB": "RGB"}  # Pillow cannot convert these modes straight to RGBA

_lifting = threading.Lock()


def finite_range(values: np.ndarray) -> tuple[float, float]:
    """Return the least and the greatest of the finite values, or 0 and 1 if there are none."""
    finite = values[np.isfinite(values)]
    return (finite.min(), finite.max()) if finite.size else (0, 1)


def stretched(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Return values on a scale from 0 at `black` to 1 at `white`, where they are clipped. NaN is black."""
    return np.nan_to_num((values - black) / ((white - black) or 1)).clip(0, 1)


def is_deep(image: Image.Image) -> bool:
    """Return whether a picture is grey with over 8 bits, which Pillow's own conversions would clip at 255."""
    return image.mode.startswith(("I", "F"))


def as_rgba(image: Image.Image) -> Image.Image:
    """Return a picture of any 8-bit mode as RGBA."""
    return (image.convert(_BY_WAY_OF[image.mode]) if image.mode in _BY_WAY_OF else image).convert("RGBA")


def on_white(image: Image.Image) -> Image.Image:
    """Return a picture of any 8-bit mode as RGB, with white where it is transparent."""
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), as_rgba(image)).convert("RGB")


def load(image: Image.Image) -> None:
    """Load a picture's pixels by reading. Given a file's name, Pillow maps it, and scrambles a TIFF on its side."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return
    name, image.filename = image.filename, ""
    try:
        image.load()
    finally:
        image.filename = name


def deep_values(image: Image.Image) -> np.ndarray:
    """Return a deep picture as float32 in which more is brighter, in the units of its file."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", None)
    if tags is None:
        return values.astype(np.float32)
    if image.mode == "I" and tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 1:  # Pillow takes uint32 for int32
        values = values.view(np.uint32)
    values = values.astype(np.float32)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # zero is white
        return (_white(image) or values[np.isfinite(values)].max(initial=0)) - values
    return values


def _white(image: Image.Image) -> int:
    """Return white in a grey picture of 9 to 16 bits, or 0 for wider integers and floats, which have no fixed range."""
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode.startswith("I;16"):
        return 2 ** image.tag_v2[TiffImagePlugin.BITSPERSAMPLE][0] - 1
    return 65535 * (image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")))


def _from_black_to_white(image: Image.Image) -> Image.Image:
    """Return a deep picture as floats from 0 to 1, with its tags. Without a fixed range, it is stretched to fit."""
    values = deep_values(image)
    finite = values[np.isfinite(values)]
    black = float(finite.min(initial=0))
    scaled = stretched(values, black, _white(image) or float(finite.max(initial=black)))
    result = Image.fromarray(np.where(values == image.info.get("transparency", np.nan), np.float32(1), scaled))
    result.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return result


def _opened(file: BinaryIO) -> Image.Image:
    """Open a picture. Pillow's limit on size guards memory, and a JPEG needs little, as it can be decoded reduced."""
    try:
        return Image.open(file)
    except Image.DecompressionBombError as error:
        file.seek(0)
        if file.read(2) != b"\xff\xd8":
            raise OSError(f"{error} Only a JPEG may be larger: reduce it, or save it as one") from None
    file.seek(0)
    with _lifting:  # Pillow's limit is global, so it is lifted only while the header is read
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            image, nbytes = JpegImagePlugin.JpegImageFile(file), os.fstat(file.fileno()).st_size
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    if image.width * image.height > (most := min(_MOST_PIXELS, _MOST_PIXELS_PER_BYTE * nbytes)):
        raise OSError(
            f"it claims {image.width}x{image.height} pixels in {nbytes} bytes, as a decompression bomb would; "
            f"expected at most {most} pixels"
        )
    return image


def _upright(file: BinaryIO, longest_side: int) -> tuple[Image.Image, tuple[int, int]]:
    """Return the picture, which may be reduced to no less than twice `longest_side`, and its whole size."""
    image = _opened(file)
    (width, height), size = image.size, None
    if isinstance(image, JpegImagePlugin.JpegImageFile) and width * height > _DRAFTED_PIXELS:
        size = (height, width) if image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE else (width, height)
        share = 2 * longest_side / max(size)
        image.draft(None, (int(width * share) + 1, int(height * share) + 1))
    image.load()
    image = _from_black_to_white(image) if is_deep(image) else image
    ImageOps.exif_transpose(image, in_place=True)
    return image, size or image.size


def read(path: Path | None, longest_side: int = LONGEST_SIDE) -> tuple[np.ndarray, str]:
    """Return a picture as (H, W, 1 or 3) float32 in [0, 1], upright and on white, and a line of text about it."""
    path = path or Path(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning), path.open("rb") as file:
            image, size = _upright(file, longest_side)
    except Image.UnidentifiedImageError:
        raise ValueError(f"{path} is not an image in a format that can be read, such as JPEG or PNG") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None

    remark, deep, grey = f"{path.name}, {size[0]}x{size[1]}", is_deep(image), Image.getmodebase(image.mode) == "L"
    image = image if deep else on_white(image).convert("L" if grey else "RGB")
    if max(image.size) > longest_side:
        image.thumbnail((longest_side, longest_side))
        remark += f", scaled to {image.width}x{image.height}"
    picture = np.atleast_3d(np.asarray(image, np.float32))
    return picture / (1 if deep else 255), remark


def read_image(path: str | os.PathLike[str] | None = None, *, longest_side: int = LONGEST_SIDE) -> np.ndarray:
    """Return a picture file as (H, W, 3) float32 in [0, 1]: upright, on white, and reduced to fit `longest_side`.

    With no `path` it is the photograph of Grace Hopper that ships with matplotlib.

    Examples:
        >>> nd.viz.read_image().shape
        (600, 512, 3)
    """
    path = None if path is None else Path(path).expanduser()
    picture, _ = read(path, whole_number("longest_side", longest_side, least=1))
    return picture.repeat(3 // picture.shape[2], axis=2).clip(0, 1)
