"""Pictures of every orientation, depth and size are upright, visible and read."""

import struct

import numpy as np
import pytest
from PIL import Image

from numbadcn import viz
from numbadcn.cli import main
from numbadcn.viz import _photographs
from numbadcn.viz._pictures import pictures

LEVELS = np.random.default_rng(0).permutation(np.linspace(0, 255, 35).round()).reshape(5, 7)
# For each value of the orientation tag, what makes the stored rows upright, by the TIFF specification.
UPRIGHT = {
    1: lambda rows: rows,
    2: np.fliplr,
    3: lambda rows: np.rot90(rows, 2),
    4: np.flipud,
    5: np.transpose,
    6: lambda rows: np.rot90(rows, -1),
    7: lambda rows: np.rot90(rows, 2).T,
    8: np.rot90,
}
STORED = {
    "uint8": LEVELS.astype("u1"),
    "uint16": LEVELS.astype("u2") * 257,
    "big-endian uint16": (LEVELS * 257).astype(">u2"),
    "int16": (LEVELS * 100 - 26000).astype("i2"),
    "uint32": LEVELS.astype("u4") * 2**24,
    "float32": LEVELS.astype("f4") / 255,
    "RGBA": np.dstack([LEVELS] * 3 + [np.full_like(LEVELS, 255)]).astype("u1"),
}


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("kind", STORED)
def test_a_tiff_is_upright_in_each_orientation(tmp_path, kind, compression):
    tifffile, path = pytest.importorskip("tifffile"), tmp_path / "scan.tif"
    for orientation, upright in UPRIGHT.items():
        tifffile.imwrite(path, STORED[kind], compression=compression, extratags=[(274, "H", 1, orientation)])
        with Image.open(path) as image:
            for found in (viz.read_image(path), pictures(image)[0]):
                np.testing.assert_allclose(found[..., 0], upright(LEVELS) / 255, atol=1e-6)


@pytest.mark.parametrize(("kind", "suffix"), [("uint8", "png"), ("uint16", "png"), ("uint8", "tif"), ("RGBA", "png")])
def test_a_file_of_pillows_is_upright_in_each_orientation(tmp_path, kind, suffix):
    for orientation, upright in UPRIGHT.items():
        (tags := Image.Exif())[274] = orientation
        Image.fromarray(STORED[kind]).save(path := tmp_path / f"scan.{suffix}", exif=tags)
        np.testing.assert_allclose(viz.read_image(path)[..., 0], upright(LEVELS) / 255, atol=1e-6)


def in_mode(mode):
    grey = Image.fromarray(STORED["uint8"])
    if mode.startswith("I;16"):
        order = {"I;16B": ">", "I;16N": "="}.get(mode, "<")
        return Image.frombytes(mode, grey.size, STORED["uint16"].astype(f"{order}u2").tobytes())
    if mode in ("I", "F"):
        return Image.fromarray(STORED["uint16" if mode == "I" else "float32"].astype(f"{mode.lower()}4"))
    if mode == "LAB":
        return Image.merge(mode, [grey, *[Image.new("L", grey.size, 128)] * 2])
    return grey.convert({"La": "LA", "RGBa": "RGBA", "HSV": "RGB", "PA": "P"}.get(mode, mode)).convert(mode)


@pytest.mark.parametrize("mode", [mode for mode in Image.MODES if mode != "1" and not mode.startswith("BGR")])
def test_a_plot_shows_a_pillow_image_of_any_mode(mode):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    viz.plot_taps(in_mode(mode), viz.Layer(np.zeros((1, 2, 5, 7)), 1), (2, 2), ax=figure.add_subplot())
    shown = figure.axes[0].images[0].get_array()[..., 0]
    np.testing.assert_allclose(shown / shown.max(), LEVELS / 255, atol=0.05 if mode == "LAB" else 1e-6)


def test_the_explorer_shows_a_deep_picture_as_it_does_its_array():
    layer = viz.Layer(np.zeros((1, 2, 5, 7)), 1)
    assert viz.explore(in_mode("I;16"), layer)._page == viz.explore(STORED["uint16"], layer)._page


@pytest.mark.parametrize("mode", ["RGB", "F"])
@pytest.mark.parametrize("size", [(7, 3), (3, 4), (4, 1)])
def test_a_pillow_images_rows_are_never_taken_for_channels(mode, size):
    assert pictures(Image.new(mode, size)).shape[1:3] == size[::-1]


@pytest.fixture(scope="module")
def large_jpeg(tmp_path_factory):
    """A phone's 200 megapixels, taken on its side. Upright, its top right quarter is white."""
    image, tags = Image.new("L", (16320, 12240)), Image.Exif()
    image.paste(255, (0, 0, 8160, 6120))
    tags[274] = 6
    image.save(path := tmp_path_factory.mktemp("large") / "phone.jpg", exif=tags)
    return path


def test_200_megapixels_are_read_and_pillow_keeps_its_limit(large_jpeg):
    picture, remark = _photographs.read(large_jpeg)
    assert remark.endswith("12240x16320, scaled to 1536x2048")
    np.testing.assert_allclose(picture.reshape(2, 1024, 2, 768).mean(axis=(1, 3)), [[0, 1], [0, 0]], atol=0.01)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(large_jpeg)


@pytest.mark.parametrize("side", [20000, 65000])
def test_a_small_jpeg_that_claims_to_be_huge_is_refused(tmp_path, capsys, side):
    Image.new("L", (8, 8)).save(path := tmp_path / "bomb.jpg")
    data = bytearray(path.read_bytes())
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
    path.write_bytes(data)
    assert main(["demo", str(path), "-o", str(tmp_path / "figure.png"), "--backend", "cpu"]) == 1
    assert "decompression bomb" in capsys.readouterr().err


def test_a_huge_png_is_refused(tmp_path):
    Image.new("1", (14000, 14000)).save(path := tmp_path / "bomb.png")
    with pytest.raises(ValueError, match="decompression bomb"):
        viz.read_image(path)
