"""The code in the README and the guides runs, each page from top to bottom in a process of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ELSEWHERE = re.compile("cupy|timm|centernet.onnx")  # code that needs a GPU, a download or the reader's own file


def code_of(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    return "\n".join(each for each in blocks if not ELSEWHERE.search(each))


PAGES = [each for each in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if code_of(each)]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page(page, tmp_path):
    code = code_of(page)
    for package, words in (("torch", "torch|compat"), ("jax", "jax")):
        if re.search(words, code):
            pytest.importorskip(package)
    (script := tmp_path / "page.py").write_text(code, "utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
