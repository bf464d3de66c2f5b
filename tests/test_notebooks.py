"""Every notebook is committed with its figures, has links that lead somewhere, and runs from top to bottom."""

import json
import re
from pathlib import Path

import pytest
from PIL import Image

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def opens_with_a_picture(notebook):
    first = next(cell for cell in notebook["cells"] if cell["cell_type"] == "code")
    return any("image/jpeg" in output.get("data", ()) for output in first["outputs"])


@each_notebook
def test_it_is_committed_small_and_with_its_figures(path):
    assert path.stat().st_size < 1.5e6
    notebook = json.loads(path.read_bytes())
    assert opens_with_a_picture(notebook)
    text = "".join("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "markdown")
    assert not [link for link in re.findall(r"]\((?!https:)([^)#]+)", text) if not (path.parent / link).exists()]


@each_notebook
def test_its_top_says_what_it_needs_and_how_long_it_takes(path):
    top = "".join(json.loads(path.read_bytes())["cells"][0]["source"])
    needs = re.search(r"\*\*Needs\*\* (.*)\*\*Takes\*\* about ", top, re.S)[1]
    installed = re.findall(r"%pip install ([^`]+)`", needs)
    assert {"scikit-image" if each == "skimage" else each for each in packages_of(path)} <= {
        *" ".join(installed).split()
    }


def test_the_course_lists_them_all_in_order():
    listed = re.findall(r"]\((\S+\.ipynb)\)", (NOTEBOOKS[0].parent / "README.md").read_text("utf-8"))
    assert listed == [path.name for path in NOTEBOOKS]


def packages_of(path):
    signs = {name: f'" *(import|from) {name}' for name in ("torch", "timm", "skimage", "mlxtend")}
    signs["onnxscript"] = "torch.onnx.export"
    return [package for package, sign in signs.items() if re.search(sign, path.read_text("utf-8"))]


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a notebook in a folder that has nothing else, after some changes to its source."""
    client, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # other tests fill the cores
    monkeypatch.setenv("NUMBADCN_QUIET", "1")
    (folder := tmp_path / "elsewhere").mkdir()

    def run(path, *changes, trains=False):
        for package in packages_of(path):
            pytest.importorskip(package)
        notebook = nbformat.read(path, as_version=4)
        code = [cell for cell in notebook.cells if cell.cell_type == "code"]
        for old, new in changes:
            cell = next(cell for cell in code if old in cell.source)
            cell.source = cell.source.replace(old, new)
        for cell in [] if trains else code:  # a few steps of each training
            cell.source = re.sub(r"(STEPS = |STEPS, model = |tqdm\(range\()\d+", r"\g<1>3", cell.source)
        notebook = client.execute(notebook, cwd=folder, timeout=900 if trains else 300)
        assert not [out for cell in code for out in cell.outputs if out.get("name") == "stderr"]
        return notebook

    return run


@each_notebook
def test_it_runs_and_says_where(path, run):
    notebook = run(path)
    assert opens_with_a_picture(notebook)
    assert re.match("backend (cpu|cuda), on ", notebook.cells[1].outputs[0].text)


@pytest.mark.slow
def test_a_trained_detectors_file_finds_the_objects_and_pytorchs_boxes(run):
    notebook = run(NOTEBOOKS[4], trains=True)
    boxes, right = map(int, re.search(r"(\d+) boxes, the same as PyTorch's; (\d+) of them", str(notebook)).groups())
    assert 180 <= right <= boxes <= 220


@pytest.mark.large
def test_the_attention_detector_finds_the_digits(run):
    assert float(re.search(r"([\d.]+)% of the 1,000 held-out", str(run(NOTEBOOKS[9], trains=True)))[1]) > 93


@pytest.mark.large
def test_the_answer_on_offsets_holds(run):
    printed = str(run(NOTEBOOKS[10], trains=True))
    gains = [float(each) for each in re.findall(r"over the \w+ network: (-?[\d.]+)", printed)]
    zeroed, whole = map(int, re.search(r"zeroed\W+ (\d+)%, from (\d+)%", printed).groups())
    assert gains[0] > 2 and gains[0] > gains[1] and zeroed < 0.7 * whole


@pytest.mark.slow
def test_a_published_detector_is_loaded_from_a_folder_and_explored(run, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from tests.torch.test_transformers import config_of

    config = transformers.RTDetrConfig(**config_of("RTDetr"), id2label={0: "cup", 1: "spoon"})
    transformers.RTDetrForObjectDetection(config).save_pretrained(folder := tmp_path / "detector")
    transformers.RTDetrImageProcessor().save_pretrained(folder)
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    outputs = run(NOTEBOOKS[9], ("DETECTOR = None", f"DETECTOR = {str(folder)!r}")).cells[-1].outputs
    assert len(re.findall(r"query \d: (cup|spoon), \d+%", "".join(each.get("text", "") for each in outputs))) == 3
    assert "model.decoder.layers.1.encoder_attn" in str(outputs) and "image/jpeg" in outputs[-1].data


@pytest.mark.slow
def test_no_kernel_is_compiled_while_the_bar_estimates_the_time(run, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(cache := tmp_path / "cache"))
    count = f"print('kernels:', len(__import__('glob').glob({str(cache / '*' / '*.bin')!r})))\n"
    notebook = run(NOTEBOOKS[5], *((line, count + line) for line in ("for step in tqdm(", "bins = np.digitize(")))
    before, after = map(int, re.findall(r"kernels: (\d+)", str(notebook)))
    assert before == after > 0


WINDOWS = {  # each with the size of a picture, the columns' shape, and the points of a trace through three layers
    "uneven": ({"kernel_size": (2, 5), "dilation": 2, "padding": "same"}, (2400, 1800), (30, 104 * 139), 10**3),
    "kernel 5": ({"kernel_size": 5, "dilation": 3, "padding": "same"}, (600, 600), (75, 120**2), 25**3),
    "kernel 1": ({"kernel_size": 1, "dilation": 3, "padding": "same"}, (600, 600), (3, 120**2), 1),
    "short padding": ({"kernel_size": 3, "dilation": 4, "padding": 2}, (600, 600), (27, 116**2), 9**3),
    "no dilation": ({"kernel_size": 3, "padding": "same"}, (600, 600), (27, 120**2), 9**3),
    "panorama": ({"kernel_size": 3, "dilation": 4, "padding": 2}, (3000, 500), (27, 45 * 291), 9**3),
}


@pytest.mark.parametrize("name", ["uneven", *(pytest.param(each, marks=pytest.mark.slow) for each in [*WINDOWS][1:])])
def test_the_first_takes_another_picture_and_window(run, tmp_path, name):
    window, size, columns, points = WINDOWS[name]
    Image.radial_gradient("L").resize(size).save(picture := tmp_path / "grey.jpg")
    checks = (
        "assert min(np.ptp(each) for each in responses) > 0.01\nprint('traced', len(viz.trace(layers, units[0])[0]))"
    )
    notebook = run(
        NOTEBOOKS[0],
        ("PICTURE = None", f"PICTURE = {str(picture)!r}"),
        ('{"kernel_size": 3, "dilation": 3, "padding": "same"}', repr(window)),
        ("viz.explore(photo, layers)", f"{checks}\nviz.explore(photo, layers)"),
    )
    assert f"columns: {(1, *columns)}" in str(notebook)
    assert points * 0.7 <= int(re.search(r"traced (\d+)", str(notebook))[1]) <= points  # some end in the padding
