"""Every notebook is committed with its figures, and runs from top to bottom."""

import json
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
pytestmark = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def opens_with_a_picture(notebook):
    first = next(cell for cell in notebook["cells"] if cell["cell_type"] == "code")
    return any("image/jpeg" in output.get("data", ()) for output in first["outputs"])


def test_it_is_committed_small_and_with_its_figures(path):
    assert path.stat().st_size < 1.5e6
    assert opens_with_a_picture(json.loads(path.read_bytes()))


def test_it_runs(path):
    client, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    if "timm" in path.read_text("utf-8") and "import torch" in path.read_text("utf-8"):
        pytest.importorskip("timm")
    notebook = client.execute(nbformat.read(path, as_version=4), cwd=path.parent, timeout=300)
    assert opens_with_a_picture(notebook)
    assert not [out for cell in notebook.cells for out in cell.get("outputs", ()) if out.get("name") == "stderr"]
