"""The documented install, on top of the packages that Colab's images have. Each case downloads about 1 GB."""

import configparser
import os
import shutil
import subprocess
import venv
from pathlib import Path

import pytest

from numbadcn.cuda.runtime import toolchain

ROOT = Path(__file__).parents[1]

# From `pip-freeze.gpu.txt` of googlecolab/backend-info.
OCTOBER = (
    "numba-cuda==0.28.2 cuda-bindings==13.0.3 cuda-core==0.7.0 nvidia-nvvm==13.0.88 nvidia-nvjitlink==13.0.88 "
    "nvidia-cuda-nvrtc==13.0.88 cupy-cuda13x==14.0.1"
)
IMAGES = {
    "October 2026": ("cuda13", f"{OCTOBER} cuda-toolkit==13.0.2"),
    "October 2026, with nothing to hold the compiler back": ("cuda13", OCTOBER),
    "August 2026": (
        "cuda12",
        "numba-cuda==0.22.2 cuda-bindings==12.9.7 cuda-core==0.3.2 cuda-toolkit[nvcc,nvjitlink,nvrtc,cudart]==12.8.*",
    ),
}


@pytest.mark.parametrize("major", [12, 13])
def test_the_mending_command_asks_for_what_the_extras_do(major):
    (settings := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    extra = settings["options.extras_require"][f"cuda{major}"].split()
    assert {each.format(major) for each in toolchain.REQUIREMENTS} < set(extra)


@pytest.mark.large
@pytest.mark.parametrize("image", IMAGES)
def test_gpu_kernels_build_on_colabs_packages(tmp_path, image):
    extra, pins = IMAGES[image]
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    venv.create(tmp_path, with_pip=True)

    def run(*command):
        variables = os.environ | {
            "NUMBADCN_CACHE_DIR": str(tmp_path / "cache"),
            "PYTHONPATH": "",
            "NUMBADCN_QUIET": "1",
        }
        return subprocess.run(
            [tmp_path / "bin/python", "-m", *command], capture_output=True, text=True, cwd=tmp_path, env=variables
        )

    def install(*packages):
        done = run("pip", "install", "--quiet", "--no-compile", *packages)
        assert done.returncode == 0, done.stderr

    install("numba==0.61.2", "numpy==2.1.3", *pins.split())
    install(source)
    report = run("numbadcn", "doctor")
    assert report.returncode == 1
    assert f'pip install "numba-cuda[cu{extra[-2:]}]' in report.stdout

    install(f"{source}[{extra}]")
    report = run("numbadcn", "doctor")
    assert (report.returncode, report.stderr) == (0, ""), report.stdout
    built = run("numbadcn", "compile", "--gpu", "sm_75", "--dtype", "float16")
    assert (built.returncode, built.stderr) == (0, "")
