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


def run(path, monkeypatch, *changes, trains=False):
    client, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    needs = {name: f'" *import {name}' for name in ("torch", "timm", "skimage")} | {"onnxscript": "torch.onnx.export"}
    for package, sign in needs.items():
        if re.search(sign, path.read_text("utf-8")):
            pytest.importorskip(package)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # other tests fill the cores
    monkeypatch.setenv("NUMBADCN_QUIET", "1")
    notebook = nbformat.read(path, as_version=4)
    for old, new in changes:
        assert old in notebook.cells[1].source
        notebook.cells[1].source = notebook.cells[1].source.replace(old, new)
    for cell in [] if trains else notebook.cells:  # a few steps of each training
        cell.source = re.sub(r"(STEPS = |STEPS, model = |tqdm\(range\()\d+", r"\g<1>3", cell.source)
    notebook = client.execute(notebook, cwd=path.parent, timeout=300)
    assert not [out for cell in notebook.cells for out in cell.get("outputs", ()) if out.get("name") == "stderr"]
    return notebook


@each_notebook
def test_it_runs_and_says_where(path, monkeypatch):
    notebook = run(path, monkeypatch)
    assert opens_with_a_picture(notebook)
    assert re.match("backend (cpu|cuda), on ", notebook.cells[1].outputs[0].text)


@pytest.mark.slow
def test_a_trained_detectors_file_finds_the_objects_and_pytorchs_boxes(monkeypatch):
    notebook = run(NOTEBOOKS[4], monkeypatch, trains=True)
    boxes, right = map(int, re.search(r"(\d+) boxes, the same as PyTorch's; (\d+) of them", str(notebook)).groups())
    assert 180 <= right <= boxes <= 220


def test_the_first_takes_another_picture_and_window(monkeypatch, tmp_path):
    Image.linear_gradient("L").resize((2400, 1800)).save(picture := tmp_path / "grey.jpg")
    changes = ("PICTURE = None", f"PICTURE = {str(picture)!r}"), ('"kernel_size": 3', '"kernel_size": (2, 5)')
    assert "columns: (1, 30, 12288)" in str(run(NOTEBOOKS[0], monkeypatch, *changes))
