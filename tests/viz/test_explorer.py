"""The explorer's page: its size and, in headless Chromium and Firefox, what it draws."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import numbadcn as nd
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
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def browser(request, downloads):
    api, name = pytest.importorskip("playwright.sync_api"), request.param
    options = {"executable_path": shutil.which(name) or pytest.skip(f"no {name} on PATH"), "downloads_path": downloads}
    if name == "firefox":  # Mozilla's own build, which tells of no download
        preferences = {"browser.download.dir": str(downloads), "browser.download.folderList": 2}
        options |= {"channel": "moz-firefox", "firefox_user_prefs": preferences}
    with api.sync_playwright() as playwright:
        yield getattr(playwright, name).launch(**options)


class Viewer:
    """An open explorer, driven in the image's coordinates."""

    def __init__(self, page, frame):
        self.page, self.frame = page, frame
        frame.wait_for_selector("#heading:not(:empty)")

    def painted(self):
        return json.loads(self.frame.evaluate("JSON.stringify(painted)"))

    def on_canvas(self, place):
        return self.frame.evaluate("(place) => camera.toCanvas(place)", [*map(float, place)])

    def hover(self, place):
        box, (y, x) = self.frame.locator("#view").bounding_box(), self.on_canvas(place)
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
        y, x = self.on_canvas(place)
        return self.frame.evaluate(f"[...camera.pen.getImageData({x}, {y}, 1, 1).data]")[:3]


@pytest.fixture
def show(browser, tmp_path):
    """Opens an explorer from a file, or as a notebook holds it. Errors and requests fail the test."""
    page, faults = browser.new_context(has_touch=True).new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or faults.append(request.url)
    )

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


@pytest.mark.parametrize(
    "name", ["cosine, circular", "cubic, reflect", "quadratic", "widest", "a width for each sample"]
)
def test_the_page_follows_each_layers_rule(show, name):
    widths = np.random.default_rng(0).uniform(0.4, 1.4, (9, 48, 64, 2)).astype("f4")
    rule = RULES.get(name, {"interpolation": "gaussian", "parameter": widths})
    layers = [random_layer((48, 64), **each) for each in (RULES["linear, symmetric"], rule)]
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


def pin(viewer, place):
    viewer.hover(place)
    viewer.page.mouse.down()
    viewer.page.mouse.up()


def text(viewer, name):
    return viewer.frame.text_content(f"#{name}")


def test_each_step_has_its_own_scale_and_bad_ones_are_marked(show):
    steps = [random_layer((48, 64)) for _ in range(3)]
    steps[2].offset *= 1e4
    steps[0].mask = RANDOM.uniform(-3, 5, steps[0].mask.shape).astype(np.float32)
    steps[1].mask[0, 0, 0, 0] = np.nan
    with pytest.warns(viz.OffsetWarning, match="1 of 55,296 masks are NaN"):
        viewer = show(viz.explore(IMAGE, steps=steps))
    assert viewer.frame.evaluate("[...document.querySelectorAll('#bad-steps i')].map((i) => i.style.left)") == [
        "50%",
        "100%",
    ]
    viewer.frame.fill("#step", "0")
    viewer.choose(map="size")
    assert 2 < float(text(viewer, "key-text").split()[2]) < 2.5
    viewer.choose(map="mask")
    assert text(viewer, "key-text") == "-3 to 5"


def test_offsets_past_float16_keep_their_figure(show):
    layers = [random_layer((48, 64)), random_layer((48, 64))]
    layers[1].offset[:] = 3e5
    with pytest.warns(UserWarning):
        viewer = show(explorer := viz.explore(IMAGE, layers, max_bytes=1_600_000))
    assert "float16" in explorer.notes[0] and "424000 px" in text(viewer, "figures")


def test_it_opens_on_the_first_bad_layer(show):
    layers = [random_layer((6, 8)) for _ in range(25)]
    for layer in layers[2:]:
        layer.offset[:] = np.nan
    with pytest.warns(viz.OffsetWarning):
        viewer = show(viz.explore(IMAGE, layers))
    assert text(viewer, "heading").startswith("layer 2 ") and "23 layers have" in text(viewer, "notes")
    assert viewer.frame.evaluate("[...layer.options].slice(1, 3).map((each) => each.label)") == ["layer 1", "⚠ layer 2"]


def test_a_trace_at_a_border_has_pythons_points_and_one_cut_short_says_so(show):
    layers = [random_layer((48, 64)) for _ in range(6)]
    viewer = show(viz.explore(IMAGE, layers))
    viewer.frame.check("#trace")
    viewer.hover((24, 32))
    assert "stops at layer 2" in text(viewer, "remarks")
    assert f"{len(viz.trace(layers[2:], (24, 32)).points)} points" in text(viewer, "figures")
    viewer.choose(layer=2)
    viewer.hover((0, 0))
    points = np.vstack([viewer.points("traced"), viewer.points("outside")])
    np.testing.assert_allclose(
        np.sort(points, axis=0), np.sort(viz.trace(layers[:3], (0, 0)).points, axis=0), atol=1e-6
    )
    assert len(viewer.points("outside")) and not text(viewer, "remarks")


def test_a_model_of_two_inputs_is_traced_along_its_own_paths(show, torch):
    from tests.viz.models import Model, Theirs

    model = Model(lambda m, x, y: m.d(m.a(x).roll(4, 3) + m.b(y)) + m.c(x), **{name: Theirs() for name in "abcd"})
    inputs = torch.rand(2, 2, 2, 12, 12).unbind()
    layers, fields = viz.record(model, *inputs), [("d.dcn", (3, 9))]
    viewer = show(viz.explore(model, inputs, receptive_fields=fields))
    points = np.vstack([viewer.points("traced", 0), viewer.points("outside", 0)])
    np.testing.assert_allclose(
        np.sort(points, axis=0), np.sort(viz.trace(layers[:3:2], (3, 9)).points, axis=0), atol=1e-6
    )
    assert f"{len(viz.trace(layers[1:3], (3, 9)).points)} more points lie on another picture" in text(viewer, "remarks")
    assert "Receptive field" in text(viewer, "figures")
    viewer.choose(layer=3)
    assert "a.dcn, b.dcn, d.dcn, not feeding c.dcn" in text(viewer, "remarks")
    assert viz.explore(model, *inputs)._repr_html_() == viz.explore(model, inputs)._repr_html_()


def test_the_close_up_goes_back_to_the_pin(show):
    viewer = show(viz.explore(IMAGE, steps=[stack()[0], stack()[0]]))
    pin(viewer, (10, 12))
    viewer.hover((1, 40))
    viewer.frame.hover("#step")
    assert text(viewer, "heading") == "layer 0 at (10, 12)"


def test_taps_at_the_edge_of_a_small_map_are_in_their_true_places(show):
    layer = viz.Layer(RANDOM.uniform(-2, 2, (1, 18, 7, 7)), 3, 1, 1)
    viewer = show(viz.explore(np.zeros((56, 56)), layer))
    for pixel in [(0, 0), (6, 3)]:
        viewer.hover(in_image(np.array(pixel), 8))
        painted = viewer.painted()
        drawn = (np.array([mark["canvas"] for mark in painted["drawn"]]) - painted["origin"]) / painted["zoom"]
        np.testing.assert_allclose(drawn, in_image(layer.points()[0, 0, :, *pixel], 8), atol=1e-4)


def test_on_a_phone_the_panel_is_below_and_a_touch_only_looks(show, browser):
    viewer = show(viz.explore(IMAGE, stack()))
    viewer.page.set_viewport_size({"width": 390, "height": 800})
    picture, panel = (viewer.frame.locator(each).bounding_box() for each in ("#view", "aside"))
    assert picture["width"] > 370 and panel["y"] > picture["y"] + picture["height"] - 1
    if browser.browser_type.name == "firefox":  # Playwright's tap sends it no event
        return
    viewer.frame.wait_for_function("() => camera.size[1] <= 390")
    viewer.page.touchscreen.tap(100, picture["y"] + 150)
    viewer.frame.wait_for_function("() => painted.pixel[1] < 5", timeout=10_000)
    touched = viewer.painted()
    viewer.frame.click("#pin")
    assert not touched["pinned"] and len(viewer.painted()["pinned"]) == 1


def test_the_keyboard_alone(show):
    viewer = show(viz.explore(IMAGE, stack()))
    viewer.frame.focus("#save-png")
    for key in ("Tab", "Enter", "ArrowLeft", "Enter"):
        viewer.page.keyboard.press(key)
    assert viewer.frame.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
    assert len(viewer.painted()["pinned"]) == 2
    viewer.page.keyboard.press("Escape")
    assert not viewer.painted()["pinned"]


def test_moving_traces_no_pin_again_and_a_step_seen_before_redraws_no_map(show):
    viewer = show(viz.explore(IMAGE, steps=[stack(), stack()]))
    viewer.frame.check("#trace")
    viewer.choose(map="size")
    for place in [(10, 10), (20, 30), (40, 50)]:
        pin(viewer, place)
    viewer.frame.fill("#step", "0")
    viewer.frame.evaluate("""() => {
        window.calls = [];
        for (const name of ["traceFrom", "paintMap"]) {
            const own = window[name];
            window[name] = (...given) => (calls.push(name), own(...given));
        }
    }""")
    viewer.frame.fill("#step", "1")
    viewer.hover((30, 10))
    assert viewer.frame.evaluate("calls") == ["traceFrom"]


def save(viewer, downloads, path):
    viewer.frame.click(f"#save-{path.suffix[1:]}")
    for _ in range(300):
        viewer.page.wait_for_timeout(100)
        files = (file for file in downloads.iterdir() if file.suffix not in (".part", ".crdownload"))
        if whole := [file for file in files if file.stat().st_size]:
            break
    return whole[0].rename(path)


@pytest.mark.parametrize("in_notebook", [False, True])
def test_the_view_is_saved_with_its_keys(show, in_notebook, tmp_path, downloads):
    viewer = show(viz.explore(IMAGE, random_layer((48, 64), 2, name="<b>&")), in_notebook)
    viewer.choose(map="size")
    assert text(viewer, "colours") == "● group 0● group 1"
    assert not viewer.page.is_visible(".numbadcn-hint")
    for kind in ("svg", "png"):
        save(viewer, downloads, tmp_path / f"view.{kind}")
    svg = ElementTree.parse(tmp_path / "view.svg").getroot()
    assert len(svg.findall("{*}circle")) == 18 and len(svg.findall("{*}image")) == 3
    assert {"<b>& at (24, 32)", "group 1"} < {each.text for each in svg.findall("{*}text")}
    assert Image.open(tmp_path / "view.png").width == 3 * float(svg.get("width"))


def test_attention_by_query_head_and_level(show):
    references = RANDOM.uniform(0.3, 0.7, (2, 5, 1, 4))
    locations = references[:, :, None, :, None, :2] + RANDOM.uniform(-0.2, 0.2, (2, 5, 3, 2, 4, 2))
    layer = viz.attention_layer([(12, 16), (6, 8)], locations, RANDOM.random((2, 5, 3, 2, 4)), references)
    viewer, places = show(viz.explore(IMAGE, layer)), locations[..., ::-1] * (48, 64) - 0.5
    viewer.hover(references[0, 3, 0, 1::-1] * (48, 64) - 0.5)
    np.testing.assert_allclose(viewer.points(), places[0, 3].reshape(-1, 2), atol=1e-4)
    viewer.choose(item=1, group=2, level=1)
    viewer.frame.fill("#query", "4")
    assert text(viewer, "heading") == "layer 0, query 4"
    np.testing.assert_allclose(viewer.points(), places[1, 4, 2, 1], atol=1e-4)


def assert_shows(viewer, seen, places):
    """At each of some places, from 0 to 1, the picture has the colour of a map (3, H, W) of the layer's input."""
    for place in places:
        found = viewer.frame.evaluate(
            """([y, x]) => {
                const pen = make("canvas", { width: picture().width, height: picture().height }).getContext("2d");
                pen.drawImage(picture(), 0, 0);
                return [...pen.getImageData(x * picture().width, y * picture().height, 1, 1).data];
            }""",
            place,
        )
        colour = seen[:, *np.multiply(place, seen.shape[1:]).astype(int)].numpy()
        np.testing.assert_allclose(np.divide(found[:3], 255), colour if colour.any() else 0.13, atol=0.03)


def test_a_detector_is_drawn_on_its_resized_and_padded_images(show, torch):
    from tests.viz.models import detector, ramps

    model = detector()
    viewer = show(viz.explore(model, [ramps(2, 40, 60)[0], ramps(2, 50, 30)[1]]))
    for item, seen in enumerate(model.backbone.layer.seen):
        viewer.choose(item=item)
        assert_shows(viewer, seen, [(0.1, 0.1), (0.4, 0.55), (0.3, 0.8), (0.7, 0.2), (0.9, 0.9)])
        size = np.array(viewer.frame.evaluate("imageSize"))
        viewer.hover(place := in_image(np.array([20, 9]), size / seen.shape[1:]))
        assert viewer.painted()["pixel"] == [20, 9]
        np.testing.assert_allclose(viewer.points(), [place], atol=1e-6)


def test_each_layer_and_item_has_its_own_picture(show, torch):
    from tests.viz.models import Model, Seeing, ramps

    def run(m, a, b):
        return m.second(b[..., 5:20]), m.lost(m.both(torch.cat([a, b])).sort(2, descending=True)[0])

    model = Model(run, second=Seeing(), both=Seeing(), lost=Seeing())
    viewer = show(viz.explore(model, *ramps(2, 24, 32).split(1)))
    for index, module in enumerate(model.children()):
        for item, seen in enumerate(module.seen):
            viewer.choose(layer=index, **{"item": item} if index else {})
            assert_shows(viewer, seen, [(0.1, 0.1), (0.7, 0.9)])
        assert ("the layer's own input" in text(viewer, "remarks")) == (module is model.lost)


def test_a_layer_with_more_items_than_images_has_no_picture(show):
    viewer = show(viz.explore(np.ones((48, 64)), [random_layer((48, 64), items=1), random_layer((48, 64))]))
    viewer.choose(item=1)
    assert max(viewer.colour_at((2, 2))) < 50
    viewer.choose(layer=0)
    assert min(viewer.colour_at((2, 2))) > 200


@pytest.mark.parametrize("kind", ["attention", "query", "grid_sample"])
def test_a_trace_through_attention_or_grid_sample_is_pythons(show, torch, kind):
    from tests.viz.models import Model, Theirs, pyramid

    torch.manual_seed(0)
    grid, image = torch.rand(2, 12, 12, 2) - 0.5, torch.rand(2, 2, 12, 12)
    warping = Model(lambda m, x: m.b(torch.grid_sampler(m.a(x), grid, 0, 0, False)), a=Theirs(), b=Theirs())
    layers = viz.record(warping if kind == "grid_sample" else pyramid(), image)[: 4 if kind == "query" else None]
    viewer = show(viz.explore(image, layers))
    viewer.frame.check("#trace")
    viewer.frame.fill("#query", "150") if kind == "query" else viewer.hover((5, 7))
    points = np.vstack([viewer.points("traced"), viewer.points("outside")])
    expected = viz.trace(layers, 150 if kind == "query" else (5, 7)).points
    assert len(expected) > 3
    np.testing.assert_allclose(np.sort(points, axis=0), np.sort(expected, axis=0), atol=1e-5)


def shaded(viewer, size):
    weights = np.zeros(size)
    for each in viewer.painted()["read"]:
        if tuple(each["size"]) == size:
            weights[tuple(each["pixel"])] = each["weight"]
    return weights


def test_a_box_shows_its_bins_and_their_pixels_in_its_own_item(show):
    rois, offset = np.array([[0, 2.0, 2, 30, 30], [1, -9, -22, 13, 10]]), RANDOM.random((2, 2, 2, 2)) / 10
    layer = viz.roi_layer(IMAGE.shape, rois, offset)
    viewer = show(viz.explore(IMAGE, layer))
    viewer.frame.fill("#query", "1")
    assert viewer.frame.input_value("#item") == "1" and text(viewer, "heading") == "layer 0, box 1"
    gradients = nd.deform_roi_pool_backward(np.ones((1, 3, 2, 2)), IMAGE, rois[1:], offset[1:], 2)
    np.testing.assert_allclose(shaded(viewer, (48, 64)), gradients.input[1, 0], atol=1e-9)
    centres = layer.points()[1, 1, 0]
    np.testing.assert_allclose(viewer.points(), centres[2:], atol=1e-4)
    assert centres[2, 1] < -1 and "2 of 4" in text(viewer, "figures")
    np.testing.assert_allclose(viewer.painted()["bins"], centres[:, None] + [(-8, -5.5), (8, 5.5)], atol=1e-4)
    viewer.choose(item=0)
    assert text(viewer, "heading") == "layer 0, box 0" and len(viewer.points()) == 4


def test_it_opens_on_an_item_with_a_box_and_each_step_has_its_own_boxes(show):
    steps = [viz.roi_layer(IMAGE.shape, np.array([[item, 2.0, 2, 30, 30]]), np.zeros((1, 2, 2, 2))) for item in (0, 1)]
    viewer = show(viz.explore(IMAGE, steps=steps))
    assert viewer.frame.input_value("#item") == "1" and len(viewer.points()) == 4
    viewer.frame.fill("#step", "0")
    assert "Boxes in this item" in text(viewer, "figures") and not len(viewer.points())
    viewer.choose(item=0)
    assert len(viewer.points()) == 4


@pytest.mark.parametrize("kind", ["attention", "points", "convolution"])
def test_the_pixels_that_a_border_leads_to_are_shaded_and_in_the_close_up(show, kind):
    points = np.random.default_rng(0).uniform(-12, -6, (1, 1, 3, 1, 2))
    if kind == "attention":
        locations = np.broadcast_to(points[:, :, None, None, :, 0] / 40, (1, 1, 1, 2, 3, 2))
        layer = viz.attention_layer([(48, 64), (6, 8)], locations, np.ones((1, 1, 1, 2, 3)), border="reflect")
    elif kind == "points":
        layer = viz.points_layer(points, (48, 64), border="reflect")
    else:
        layer = viz.Layer(np.full((1, 2, 48, 64), -40.25), 1, border="reflect")
    viewer = show(viz.explore(np.zeros((48, 64)), layer))
    (top, left), (bottom, right) = viewer.painted()["loupe"]
    for expected in [layer.footprint((24, 32))] if kind == "convolution" else layer.footprint(0):
        np.testing.assert_allclose(shaded(viewer, expected.shape), expected, atol=1e-4)
        y, x = in_image(np.argwhere(expected), 48 / len(expected)).T
        assert top < y.min() and y.max() < bottom and left < x.min() and x.max() < right
    red, green, _ = viewer.colour_at((y[0], x[0]))
    assert red > green + 10


def queries():
    return viz.attention_layer([(12, 16), (6, 8)], RANDOM.random((2, 40, 3, 2, 4, 2)), RANDOM.random((2, 40, 3, 2, 4)))


def test_a_chosen_query_stays(show):
    viewer = show(viz.explore(IMAGE, [queries(), queries()]))
    pin(viewer, (20, 20))
    viewer.frame.fill("#query", "17")
    for change in ({"item": 1}, {"layer": 0}, {"level": 1}):
        viewer.choose(**change)
        assert text(viewer, "heading").endswith("query 17")
        viewer.hover((2, 2))
        viewer.frame.hover("#pin")
        assert text(viewer, "heading").endswith("query 17") and viewer.frame.input_value("#query") == "17"


def test_after_back_the_controls_match_the_view(show, browser, tmp_path):
    viewer = show(viz.explore(IMAGE, steps=[stack(), stack()]))
    viewer.choose(layer=1, item=1, group=1, map="size")
    viewer.frame.check("#trace")
    viewer.frame.fill("#step", "0")
    if browser.browser_type.name == "firefox":  # Playwright loses it after Back, and a reload refills forms too
        viewer.page.reload()
    else:
        (other := tmp_path / "other.html").write_text("<p>Another page</p>")
        viewer.page.goto(other.as_uri())
        viewer.page.go_back()
    viewer.page.wait_for_selector("#heading:not(:empty)")
    viewer.page.wait_for_timeout(200)
    state = viewer.page.evaluate("({ ...view })")
    assert all(
        viewer.page.input_value(f"#{name}") == str(state[name]) for name in ("layer", "item", "group", "map", "step")
    )
    assert viewer.page.is_checked("#trace") == state["trace"]


def test_a_saved_key_has_its_colours_and_the_caption_its_choices(show, tmp_path, downloads):
    viewer = show(viz.explore(IMAGE, queries()))
    viewer.choose(item=1, group=2, level=1)
    texts = ElementTree.parse(save(viewer, downloads, tmp_path / "view.svg")).getroot().findall("{*}text")
    colours = {each.text: each.get("fill") for each in texts}
    assert {"item 1", "head 2", "level 1"} < colours.keys()
    assert (colours["● sample, area = weight"], colours["✕ outside"]) == ("#ffd60a", "#ff3b30")
    top = 3 * (min(float(each.get("y")) for each in texts) - 12)
    caption = np.asarray(Image.open(save(viewer, downloads, tmp_path / "view.png")))[int(top) :, :, :3]
    assert all((caption == colour).all(axis=-1).any() for colour in [(255, 214, 10), (255, 59, 48)])


@pytest.mark.parametrize(("name", "value"), [("offset", np.nan), ("offset", 1e9), ("mask", np.inf)])
def test_it_opens_on_the_item_and_the_output_with_the_problem(show, name, value):
    layer = random_layer((48, 64), items=3)
    getattr(layer, name)[1, 4, 7, 50] = value
    with pytest.warns(viz.OffsetWarning):
        viewer = show(viz.explore(IMAGE[0], layer))
    assert viewer.frame.input_value("#item") == "1" and text(viewer, "heading") == "layer 0 at (7, 50)"


@pytest.mark.parametrize("width", [390, 700, 1200])
def test_nothing_moves_as_the_slider_passes_a_bad_step(show, width):
    labels = ["0", "epoch 12, with a learning rate of 0.003 and the warm-up behind it, " * 2, "the end"]
    steps = {label: [random_layer((6, 8), name=f"backbone.layer{at}.conv2") for at in range(2)] for label in labels}
    steps[labels[1]][1].offset[:] = np.nan
    with pytest.warns(viz.OffsetWarning):
        viewer = show(viz.explore(IMAGE, steps=steps))
    viewer.page.set_viewport_size({"width": width, "height": 800})
    places = []
    for step in "012":
        viewer.frame.fill("#step", step)
        places.append([viewer.frame.locator(each).bounding_box() for each in ("#step", "#view", "#layer")])
        assert ("NaN" in text(viewer, "notes")) == (step == "1")
    assert places[0] == places[1] == places[2] and places[0][0]["width"] >= 80
    assert viewer.frame.evaluate("document.documentElement.scrollWidth") <= width
