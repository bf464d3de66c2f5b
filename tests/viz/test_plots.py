"""What the matplotlib views draw, and the summary."""

import itertools

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from numbadcn import viz
from numbadcn.viz._pictures import pictures

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::numbadcn.viz.OffsetWarning")


@pytest.fixture
def ax():
    """Axes that must also render when the test is over."""
    figure = Figure()
    yield figure.add_subplot()
    figure.draw_without_rendering()


def dots(scatter):
    return scatter.get_offsets()[:, ::-1].tolist()


def test_nine_dots_at_the_dilation_and_then_one_moves_down(ax):
    offset, image = np.zeros((1, 18, 9, 9)), np.zeros((9, 9))
    lattice = [[y, x] for y in (2, 4, 6) for x in (3, 5, 7)]
    assert dots(viz.plot_taps(image, viz.Layer(offset, 3, 1, 2, 2), (4, 5), ax=ax).moved) == lattice
    offset[:, 2] = 1
    taps = viz.plot_taps(image, viz.Layer(offset, 3, 1, 2, 2), (4, 5), ax=ax)
    assert dots(taps.grid) == lattice
    assert dots(taps.moved) == [lattice[0], [3, 5], *lattice[2:]]
    assert (taps.arrows.U.tolist(), taps.arrows.V.tolist()) == ([0] * 9, [0, 1] + [0] * 7)
    assert ax.yaxis_inverted()


def test_a_small_feature_map_lands_on_the_image_that_it_covers(ax):
    taps = viz.plot_taps(np.zeros((3, 32, 64)), viz.Layer(np.zeros((1, 2, 8, 8)), 1), [(0, 0), (7, 7)], ax=ax)
    assert dots(taps.moved) == [[1.5, 3.5], [29.5, 59.5]]


@pytest.mark.parametrize("side", [9, 10])
def test_a_strided_layer_reads_an_image_that_fits_it(ax, side):
    taps = viz.plot_taps(np.zeros((side, side)), viz.Layer(np.zeros((1, 18, 5, 5)), 3, 2, 1), (4, 4), ax=ax)
    assert [8, 8] in dots(taps.moved)
    assert len(dots(taps.outside)) == (5 if side == 9 else 0)


def test_masks_and_wild_taps(ax):
    offset, mask = np.zeros((1, 18, 20, 20)), np.arange(1.0, 10).reshape(1, 9, 1, 1) / 9 * np.ones((20, 20))
    offset[0, [0, 3, 4], 10, 10] = -np.inf, 1e30, np.nan
    taps = viz.plot_taps(None, viz.Layer(offset, 3, 1, 1, mask=mask), (10, 10), ax=ax)
    np.testing.assert_allclose(dots(taps.outside), [[-1.5, 9], [9, 20.5]])
    assert dots(taps.undefined) == [[9, 11]]
    np.testing.assert_allclose(taps.moved.get_sizes() / taps.moved.get_sizes()[-1], np.arange(4, 10) / 9)
    assert 20.5 < ax.get_xlim()[1] < 23


@pytest.mark.parametrize("group", range(8))
def test_motion_shows_in_its_own_group_alone(ax, group):
    offset = np.zeros((1, 8, 9, 2, 6, 6))
    offset[0, 3, :, 0], offset[0, 3, :, 1] = 2, -1
    layer, moves = viz.Layer(offset.reshape(1, -1, 6, 6), 3, 1, 1), group == 3
    size, quiver = viz.plot_size(layer, group=group, ax=ax), viz.plot_quiver(layer, group=group, ax=ax)
    np.testing.assert_allclose(size.get_array(), moves * 5**0.5)
    assert size.get_clim() == pytest.approx((0, 5**0.5))
    assert (set(quiver.V), set(quiver.U)) == ({2 * moves}, {-1 * moves})
    assert (viz.plot_direction(layer, group=group, ax=ax).get_array() == 1).all() != moves
    assert dots(viz.plot_taps(None, layer, (2, 2), group=group, ax=ax).moved)[4] == [2 + 2 * moves, 2 - moves]
    assert viz.summary(layer)[0].group_sizes[group] == pytest.approx(moves * 5**0.5)


@pytest.mark.parametrize("plot", [viz.plot_size, viz.plot_mask, viz.plot_dilation, viz.plot_direction])
def test_maps_lie_over_their_windows_and_survive_wild_values(ax, plot):
    offset = np.zeros((1, 18, 4, 4))
    offset[0, :, 0, 0], offset[0, :, 1, 1] = np.nan, np.inf
    drawn = plot(viz.Layer(offset, 3, 2, input_size=9, name=r"$\not math$"), image=np.zeros((9, 9)), ax=ax)
    assert tuple(drawn.get_extent()) == (0, 8, 8, 0)


def test_trace_and_readers(ax):
    layers = [viz.Layer(np.zeros((1, 18, 15, 15)), 3, 1, 1)] * 3
    assert len(dots(viz.plot_trace(np.zeros((15, 15)), layers, (7, 7), zoom=True, ax=ax))) == 729
    assert viz.plot_readers(None, layers, (7, 7), ax=ax).get_array().count() == 49


def test_an_animation_has_a_frame_for_each_step(ax, tmp_path):
    steps = [viz.Layer(viz.fields.rotate_and_scale(9, 3, padding=1, scale=scale), 3, 1, 1) for scale in (1, 2, 3)]
    viz.animate(None, steps, (4, 4), ax=ax).save(tmp_path / "taps.gif", writer="pillow")
    assert Image.open(tmp_path / "taps.gif").n_frames == 3
    assert [1, 1] in dots(ax.collections[2])


RGB = np.random.default_rng(0).integers(0, 256, (6, 7, 3), np.uint8)


@pytest.mark.parametrize(
    "image", [RGB, RGB / 255, RGB.transpose(2, 0, 1), RGB.transpose(2, 0, 1)[None], RGB[None], Image.fromarray(RGB)]
)
def test_images_in_any_usual_form(image):
    np.testing.assert_allclose(pictures(image)[0, ..., :3], RGB / 255, atol=1e-6)


def test_a_normalised_feature_map_is_stretched():
    shown = pictures(np.random.default_rng(0).normal(size=(2, 16, 5, 5)))
    assert (shown.shape, shown.min(), shown.max()) == ((2, 5, 5, 3), 0, 1)


@pytest.mark.parametrize(
    ("image", "pixels", "message"),
    [
        (None, [(0, 0), (0, 6)], r"pixel is \(0, 6\)"),
        (np.zeros(5), (0, 0), "image has shape"),
        (np.zeros((2, 3, 5, 5)), (0, 0), "expected one image"),
    ],
)
def test_bad_arguments(image, pixels, message):
    with pytest.raises(ValueError, match=message):
        viz.plot_taps(image, viz.Layer(np.zeros((1, 18, 5, 6)), 3), pixels)


def test_the_summary():
    offset = viz.fields.rotate_and_scale(4, 3, padding=1, scale=1)
    table = viz.summary([viz.Layer(offset, 3, 1, 1, name="<b>neck</b>"), viz.Layer(offset, 3, 1, 2, 2)])
    assert [(row.name, row.dilation, row.problem) for row in table] == [("<b>neck</b>", 1, None), ("layer 1", 2, None)]
    assert table[0].outside == pytest.approx(1 - (10 / 12) ** 2)
    assert "<b>neck</b>" in repr(table)
    assert "&lt;b&gt;neck" in table._repr_html_()


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        (np.s_[0, 0, 0, 0], np.nan, "1 of 1,152 offsets are NaN"),
        (np.s_[0, 0, 0, 0], np.inf, "run away"),
        (np.s_[:], 6, "run away"),
    ],
)
def test_the_summary_names_a_layer_that_has_gone_wrong(where, value, message):
    offset = np.zeros((1, 18, 8, 8))
    healthy = viz.Layer(offset, 3, 1, 1, name="stem")
    offset[where] = value
    with pytest.warns(viz.OffsetWarning, match=f"^head.dcn: .*{message}") as caught:
        viz.summary([healthy, viz.Layer(offset, 3, 1, 1, name="head.dcn")])
    assert len(caught) == 1


@pytest.mark.gpu
def test_device_arrays(ax, cupy):
    from numba import cuda

    for move in (cupy.asarray, cuda.to_device):
        taps = viz.plot_taps(move(RGB), viz.Layer(move(np.ones((1, 2, 6, 7), np.float16)), 1), (2, 3), ax=ax)
        assert dots(taps.moved) == [[3, 4]]


@pytest.mark.parametrize("layout", [None, "constrained"])
def test_five_panels_in_seven_inches_keep_apart(layout):
    layer = viz.Layer(np.ones((1, 36, 9, 9)), 3, 1, 1, name="backbone.layer3.11.conv2.deformable")
    figure = Figure((7, 2.4), layout=layout)
    axes = figure.subplots(1, 5)
    taps = viz.plot_taps(None, layer, (4, 4), ax=axes[0])
    for ax, plot in zip(axes[1:], (viz.plot_size, viz.plot_direction, viz.plot_dilation, viz.plot_quiver), strict=True):
        plot(layer, ax=ax)
    figure.draw_without_rendering()
    assert not any(left.get_tightbbox().x1 > right.get_tightbbox().x0 for left, right in itertools.pairwise(axes))
    assert taps.arrows.zorder > taps.moved.zorder and taps.moved.get_sizes().max() < 12
    assert [each.get_text() for each in axes[0].get_legend().texts][-2:] == ["group 0", "group 1"]


def test_options_for_figures(ax):
    layer = viz.Layer(
        np.ones((1, 18, 9, 9)), 3, 1, 1, mask=np.linspace(-3, 5, 81).reshape(9, 9) * np.ones((1, 9, 1, 1))
    )
    style = {"title": "ours", "key": False, "cmap": "gray", "vmax": 4, "colors": "blue", "dot_size": 2}
    drawn, taps = viz.plot_size(layer, ax=ax, **style), viz.plot_taps(None, layer, (4, 4), ax=ax, **style)
    assert (drawn.get_clim(), drawn.cmap.name, drawn.colorbar, ax.get_legend(), ax.get_title()) == (
        (0, 4),
        "gray",
        None,
        None,
        "ours",
    )
    assert (taps.moved.get_facecolor() == (0, 0, 1, 1)).all() and set(taps.moved.get_sizes()) == {240}
    assert viz.plot_mask(layer, ax=ax).get_clim() == pytest.approx((-3, 5))
    with pytest.raises(TypeError, match="colour_map"):
        viz.plot_size(layer, colour_map="gray")


@pytest.mark.parametrize("mode", ["L", "RGBA", "P"])
def test_a_picture_is_read_whole_and_in_colour(mode, tmp_path):
    whole = np.zeros((1800, 2400), np.uint8)
    whole[900:, 1200:] = 255
    Image.fromarray(whole).convert(mode).save(tmp_path / "picture.png")
    picture = viz.read_image(str(tmp_path / "picture.png"), longest_side=128)
    assert (picture.shape, picture[0, 0, 0], picture[-1, -1, 2]) == ((96, 128, 3), 0, 1)


def test_a_colour_bar_has_the_colours_of_the_map_over_its_image():
    offset, figure = np.ones((1, 2, 40, 40)), Figure()
    offset[0, :, 0, 0] = 30
    drawn = viz.plot_size(viz.Layer(offset, 1), image=np.full((40, 40), 0.2), ax=figure.add_subplot())
    (canvas := FigureCanvasAgg(figure)).draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1, :, :3].astype(int)
    places = drawn.axes.transData.transform((20, 20)), drawn.colorbar.ax.transData.transform((0.5, 0.99 * 2**0.5))
    np.testing.assert_allclose(*(pixels[int(y), int(x)] for x, y in places), atol=6)
    assert drawn.colorbar.extend == "max"
