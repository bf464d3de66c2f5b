"""The recipe of CONTRIBUTING.md for a new operation, followed whole in a copy of the project."""

import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_new_operation_has_gradients_twins_and_views(tmp_path):
    pytest.importorskip("torchvision"), pytest.importorskip("jax")
    for folder in ("numbadcn", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "setup.cfg", tmp_path)
    steps = re.findall(r"```python\n +# (\S+)\n(.*?) *```", (ROOT / "CONTRIBUTING.md").read_text("utf-8"), re.S)
    for name, code in steps:
        with (tmp_path / name).open("a", encoding="utf-8") as file:
            file.write(textwrap.dedent(code))

    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", steps[-1][0]]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    assert re.search(r"(?m)^6 passed, 1 deselected", report), report
