"""The explorer's page: its size and, in headless Chromium, what it draws."""

import shutil

import numpy as np
import pytest

from numbadcn import viz
from tests.sampling.examples import RULES

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.random((2, 3, 48, 64)) * 0.2


def random_layer(size, groups=1, stride=1, dilation=1, items=2, **options):
    offset = RANDOM.normal(0, 1.2, (items, 18 * groups, *size)).astype(np.float32)
    mask = RANDOM.uniform(0.5, 1, (items, 9 * groups, *size)).astype(np.float32)
    return viz.Layer(offset, 3, stride, dilation, dilation, mask, **options)


def stack():
    return [random_layer((48, 64)), random_layer((24, 32), 2, stride=2), random_layer((12, 16), 2, dilation=2)]


def test_three_layers_fit_the_page_whole():
    explorer = viz.explore(RANDOM.random((512, 512, 3)), [random_layer((128, 128), items=1) for _ in range(3)])
    assert not explorer.notes
    assert len(explorer._repr_html_()) < 10e6


@pytest.mark.parametrize(("groups", "steps", "limit"), [(2, 1, 10**7), (8, 1, 10**7), (1, 30, 10**6)])
def test_more_is_thinned_with_a_warning(groups, steps, limit):
    layers = [random_layer((128, 128), groups, items=1) for _ in range(3)]
    with pytest.warns(UserWarning, match="To fit the page"):
        explorer = viz.explore(RANDOM.random((512, 512, 3)), steps=[layers] * steps, max_bytes=limit)
    assert 0.5 * limit < len(explorer._repr_html_()) < limit


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: viz.explore(IMAGE), TypeError, "either layers or steps"),
        (lambda: viz.explore(IMAGE, np.zeros((2, 18, 4, 4))), TypeError, "expected viz.Layer"),
        (lambda: viz.explore(IMAGE, steps=[stack(), stack()[:2]]), ValueError, "step 1 has .* of the first step"),
        (lambda: viz.explore(IMAGE, stack(), max_bytes=1000), ValueError, "max_bytes leaves no room"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or pytest.skip("no chromium on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


class Viewer:
    """An open explorer, driven in the image's coordinates."""

    def __init__(self, page, frame):
        self.page, self.frame = page, frame
        frame.wait_for_selector("#heading:not(:empty)")

    def painted(self):
        return self.frame.evaluate("painted")

    def hover(self, place):
        box, painted = self.frame.locator("#view").bounding_box(), self.painted()
        y, x = np.add(painted["origin"], np.multiply(place, painted["zoom"]))
        self.page.mouse.move(box["x"] + x, box["y"] + y)
        self.frame.evaluate("new Promise(requestAnimationFrame)")

    def points(self, kind="moved", pin=None):
        painted = self.painted()
        marks = painted["drawn"] if pin is None else painted["pinned"][pin]
        return (
            np.reshape([mark["canvas"] for mark in marks if mark["kind"] == kind], (-1, 2)) - painted["origin"]
        ) / painted["zoom"]

    def choose(self, **choices):
        for name, value in choices.items():
            self.frame.select_option(f"#{name}", str(value))

    def colour_at(self, place):
        painted = self.painted()
        y, x = np.add(painted["origin"], np.multiply(place, painted["zoom"]))
        return self.frame.evaluate(f"[...camera.pen.getImageData({x}, {y}, 1, 1).data]")[:3]


@pytest.fixture
def show(browser, tmp_path):
    """Opens an explorer from a file, or as a notebook holds it. Errors and requests fail the test."""
    page, faults = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))

    def show(explorer, in_notebook=False):
        explorer.save(path := tmp_path / "explorer.html")
        if in_notebook:
            path.write_text(f'<meta charset="utf-8">{explorer._repr_html_()}', "utf-8")
        page.goto(path.as_uri())
        return Viewer(page, page.frames[-1])

    yield show
    page.context.close()
    assert not faults


def in_image(points, scale):
    return (points + 0.5) * scale - 0.5


@pytest.mark.parametrize("in_notebook", [False, True])
def test_hovering_draws_the_sampling_points(show, in_notebook):
    layers = stack()
    viewer = show(viz.explore(IMAGE, layers), in_notebook)
    for index, group, item, place, pixel, scale, geometry in [
        (0, None, 0, (20, 30), (20, 30), 1, (1, 1, 1)),
        (1, 1, 1, (20, 30), (10, 15), 1, (2, 1, 1)),
        (2, 0, 1, (25.5, 33.5), (6, 8), 4, (1, 2, 2)),
    ]:
        viewer.choose(layer=index, item=item, **({} if group is None else {"group": group}))
        viewer.hover(place)
        points = viz.sampling_points(layers[index].offset, 3, *geometry)[item, group or 0, :, *pixel]
        assert viewer.painted()["pixel"] == list(pixel)
        np.testing.assert_allclose(viewer.points(), in_image(points, scale), atol=1e-6)
        assert viewer.colour_at(in_image(points[-1], scale)) == [255, 214, 10]


def test_pins_stay_and_follow_the_steps(show):
    history = {"start": random_layer((48, 64)), "epoch 9": random_layer((48, 64))}
    viewer = show(viz.explore(IMAGE, steps=history))
    viewer.hover((10, 12))
    viewer.page.mouse.down()
    viewer.page.mouse.up()
    viewer.hover((30, 40))
    viewer.page.keyboard.press("ArrowRight")
    for number, (label, layer) in enumerate(history.items()):
        viewer.frame.fill("#step", str(number))
        assert viewer.frame.text_content("#step-label") == label
        np.testing.assert_allclose(viewer.points(pin=0), layer.points()[0, 0, :, 10, 12], atol=1e-6)
        np.testing.assert_allclose(viewer.points(), layer.points()[0, 0, :, 30, 41], atol=1e-6)
    viewer.frame.click("#clear")
    assert not viewer.painted()["pinned"]


@pytest.mark.parametrize("name", ["cosine, circular", "cubic, reflect", "quadratic", "widest"])
def test_the_page_follows_each_layers_rule(show, name):
    layers = [random_layer((48, 64), **RULES[each]) for each in ("linear, symmetric", name)]
    viewer, shown = show(viz.explore(IMAGE, layers)), np.zeros((48, 64))
    viewer.hover((0, 63))
    for each in viewer.painted()["read"]:
        shown[tuple(each["pixel"])] = each["weight"]
    np.testing.assert_allclose(shown, layers[1].footprint((0, 63)), atol=1e-9)
    viewer.frame.check("#trace")
    viewer.hover((0, 63))
    points = viz.trace(layers, (0, 63)).points
    np.testing.assert_allclose(np.sort(viewer.points("traced"), axis=0), np.sort(points, axis=0), atol=1e-6)


@pytest.mark.parametrize("group", [None, 1])
def test_the_trace_is_pythons(show, group):
    layers = stack()
    viewer = show(viz.explore(IMAGE, layers))
    viewer.frame.check("#trace")
    viewer.choose(group=-1 if group is None else group)
    viewer.hover((9.5, 33.5))
    points, weights = viz.trace(layers, (2, 8), group=group)
    inside = ((points > -1) & (points < (48, 64))).all(axis=1)
    np.testing.assert_allclose(np.sort(viewer.points("traced"), axis=0), np.sort(points[inside], axis=0), atol=1e-6)
    np.testing.assert_allclose(viewer.points("traced")[-1], points[weights.argmax()], atol=1e-6)


def test_maps_show_motion_in_its_own_group_alone(show):
    offset = np.zeros((1, 8, 9, 2, 48, 64), np.float32)
    offset[0, 3, :, 0], offset[0, 3, :, 1] = 2, -1
    viewer = show(viz.explore(np.zeros((48, 64)), viz.Layer(offset.reshape(1, -1, 48, 64), 3, 1, 1)))
    for name, differs in [("size", True), ("direction", True), ("dilation", False), ("mask", False)]:
        colours = []
        for group in (2, 3, 4):
            viewer.choose(map=name, group=group)
            colours.append(viewer.colour_at((5, 5)))
        assert colours[0] == colours[2]
        assert (colours[0] != colours[1]) == differs


def test_thinned_data_says_so_and_draws_only_what_it_holds(show):
    layer = random_layer((48, 64), groups=4)
    with pytest.warns(UserWarning, match="To fit the page"):
        viewer = show(viz.explore(IMAGE, layer, max_bytes=400_000))
    assert "of every 3 in layer 0" in viewer.frame.text_content("#notes")
    viewer.hover((22, 31))
    assert viewer.painted()["pixel"] == [21, 30]
    np.testing.assert_allclose(viewer.points(), layer.points()[0, :, :, 21, 30].reshape(-1, 2), atol=4e-3)


@pytest.mark.parametrize("in_notebook", [False, True])
def test_names_stay_text_and_wild_offsets_are_marked(show, in_notebook):
    name = '</script><!--<img src=x onerror="throw 1">\'&amp; /* data */ ü层'
    layer = random_layer((48, 64), name=name)
    layer.offset[0, [0, 2, 4], 20, 30] = np.nan, np.inf, -1e30
    with pytest.warns(viz.OffsetWarning):
        viewer = show(viz.explore(IMAGE, steps={name: [layer, layer]}), in_notebook)
    viewer.hover((20, 30))
    assert viewer.frame.text_content("#heading") == f"{name} at (20, 30)"
    assert viewer.frame.text_content("#layer option") == viewer.frame.text_content("#step-label") == name
    assert viewer.frame.text_content("#notes").startswith(f"{name}: 1 of ")
    assert [len(viewer.points(kind)) for kind in ("moved", "outside", "undefined")] == [6, 2, 1]
