"""Imports point one way, and no kernel is loaded from a cache after its source has changed."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import numbadcn
from numbadcn.core import sources
from numbadcn.cuda.runtime import builders, toolchain
from numbadcn.cuda.runtime.program import Build, Kernel

PACKAGE = Path(numbadcn.__file__).parent
LEVELS = [
    {"core"},
    {"sampling"},
    {"problems"},
    {"reference", "cpu", "cuda", "formats"},
    {"ops"},
    {"layers"},
    {"models", "torch", "jax"},
    {"compat", "viz"},
    {"cli"},
]


def imports(file):
    """The package's own modules and names that a file imports."""
    source = re.sub(r"if TYPE_CHECKING:\n(    .*\n|\n)*", "", file.read_text("utf-8"))
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    names = (f"{node.module}.{each.name}".split(".") for node in nodes for each in node.names)
    return [name[1:] for name in names if name[0] == "numbadcn"]


@pytest.mark.parametrize("folder", sorted(set().union(*LEVELS)))
def test_imports_point_one_way(folder):
    level = next(number for number, folders in enumerate(LEVELS) if folder in folders)
    imported = {name[0] for file in (PACKAGE / folder).rglob("*.py") for name in imports(file)}
    assert imported
    assert not imported & set().union(*LEVELS[level:]) - {folder}


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(PACKAGE, tmp_path / "numbadcn", ignore=shutil.ignore_patterns("__pycache__")))


def test_an_edit_to_anything_that_a_gpu_kernel_imports_rebuilds_it(copy, monkeypatch):
    files = list((copy / "cuda/kernels").rglob("*.py"))
    for file in files:  # which grows
        found = (
            copy.joinpath(*name[:end]).with_suffix(".py") for name in imports(file) for end in (-1, None) if name[:end]
        )
        files += {each for each in found if each.exists()} - set(files)
    assert {copy / "sampling/rules.py", copy / "cuda/records/forward.py", copy / "core/geometry.py"} < set(files)

    for module in (sources, toolchain):
        monkeypatch.setattr(module, "PACKAGE", copy)
    monkeypatch.setattr(toolchain, "fingerprint", toolchain.fingerprint.__wrapped__)
    build, paths = Build(Kernel("fused.convolve"), "int64", "sm_80"), set()
    for count, file in enumerate(files, 1):
        file.write_bytes(file.read_bytes() + b"# edited\n")
        sources._read.cache_clear()
        paths |= {builders.entry_of(build).path for _ in range(2)}
        assert len(paths) == count, file


@pytest.mark.slow
def test_an_edit_rebuilds_the_cpu_kernels_that_it_reaches_and_no_others(copy, tmp_path):
    program = "import numpy, numbadcn as nd; print(nd.max_pool2d(numpy.float32([[[[1, 2], [3, 4]]]]), 2).item())"

    def run_after(name, old, new):
        file = copy / name
        file.write_text(file.read_text("utf-8").replace(old, new), "utf-8")
        variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path)}
        largest = float(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=variables))
        return largest, len(list(tmp_path.glob("cache/*/*.bin")))

    assert run_after("cpu/pool.py", "", "") == (4, 1)
    assert run_after("cpu/backward/stages.py", "import", "import ") == (4, 1)
    assert run_after("cpu/runtime/memory.py", "_move4(to, at, 0)", "pointer(float32(0), to)[0] = 9") == (
        9,
        2,
    )  # in a callee
    assert not [file for file in copy.rglob("__pycache__/*") if file.suffix != ".pyc"]
