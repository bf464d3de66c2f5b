"""`install`, on small stand-ins for other codebases that each test writes out."""

import importlib
import importlib.metadata
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
vision, compat = pytest.importorskip("torchvision.ops"), pytest.importorskip("numbadcn.compat")

from tests.torch.test_convert import GIVEN, MODULATED, our_calls  # noqa: E402

PACKAGES = "mmcv", "basicsr", "detectron2", "groundingdino", "DCNv3", "DCNv4", "_ext", "project"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files, by their modules' names, where they hide any real ones."""

    def ours():
        return [name for name in sys.modules if name.partition(".")[0] in PACKAGES]

    def write(name, text=""):
        path = tmp_path.joinpath(*name.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        for folder in path.parents[: name.count(".")]:
            (folder / "__init__.py").touch()
        path.write_text(textwrap.dedent(text), "utf-8")
        importlib.invalidate_caches()
        return path

    for name in ours():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(tmp_path)
    yield write
    compat.uninstall()
    for name in ours():
        del sys.modules[name]


def test_it_says_what_it_did_and_is_undone(write, capsys, monkeypatch):
    monkeypatch.delenv("NUMBADCN_QUIET", raising=False)
    before, early = (list(sys.meta_path), list(sys.path)), vision.deform_conv2d
    assert not importlib.util.find_spec("DCNv3")
    assert compat.install() == compat.install()
    assert "standing in for _ext, dcn_v2, DCNv3" in capsys.readouterr().err
    assert importlib.import_module("DCNv4.functions").DCNv4Function.apply
    assert importlib.metadata.version("DCNv3") == "1.1"
    assert vision.misc._NewEmptyTensorOp.apply(torch.ones(0, 3), [0, 4, 4]).shape == (0, 4, 4)
    assert our_calls(early, *GIVEN[:3]) == 1
    if hasattr(torch.jit, "script"):
        assert our_calls(torch.jit.script(vision.DeformConv2d(2, 3, 1)), *GIVEN[:2]) == 1

    compat.uninstall()
    assert (sys.meta_path, sys.path) == before
    assert not importlib.util.find_spec("DCNv4")
    assert our_calls(early, *GIVEN[:3]) == 0


def test_a_real_module_is_hidden_only_if_asked(write, tmp_path):
    write("_ext", "real = True")
    (tmp_path / "DCNv4").mkdir()  # a clone that was never built
    assert {"_ext", "DCNv4"} - set(compat.install(torchvision=False)) == {"_ext"}
    assert importlib.import_module("_ext").real
    assert our_calls(vision.deform_conv2d, *GIVEN[:3]) == 0
    compat.install(force="_ext")
    assert importlib.import_module("_ext").dcn_v2_forward
    compat.uninstall()
    assert importlib.import_module("_ext").real
    with pytest.raises(ValueError, match="force has 'numpy'"):
        compat.install(force=["numpy"])


def test_another_operator_of_mmcv_imports_and_says_that_it_is_missing(write):
    write("mmcv.version")
    compat.install()
    with pytest.raises(NotImplementedError, match=r"mmcv\._ext\.nms is missing"):
        importlib.import_module("mmcv._ext").nms(1)


@pytest.mark.parametrize("files", [(), ("dcn_v2", "dcn_v2_func")], ids=["no folder", "for PyTorch 0.4"])
def test_a_vendored_dcnv2_that_cannot_run(write, files):
    write("project.model", "from .DCNv2.dcn_v2 import DCN")
    for name in files:
        write(f"project.DCNv2.{name}", "import torch.utils.ffi")
    compat.install()
    assert importlib.import_module("project.model").DCN is compat.DCN


@pytest.mark.parametrize("early", [False, True], ids=["imported later", "imported earlier"])
@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("basicsr.ops.dcn.deform_conv", "from . import deform_conv_ext"),
        ("detectron2.layers.deform_conv", "from detectron2 import _C"),
    ],
    ids=["basicsr", "detectron2"],
)
def test_a_wrapper_that_refuses_the_cpu_runs_there(write, module, line, early):
    write(module, f"{MODULATED}\ntry:\n    {line}\nexcept ImportError:\n    pass")
    write("project.model", f"from {module} import modulated_deform_conv")
    if early:
        importlib.import_module("project.model")
    compat.install(torchvision=False)
    found = importlib.import_module("project.model").modulated_deform_conv(*GIVEN[:2], GIVEN[3], GIVEN[2])
    torch.testing.assert_close(found, vision.deform_conv2d(*GIVEN[:3], mask=GIVEN[3]))
    assert not hasattr(sys.modules.get("detectron2"), "_C")


@pytest.mark.slow
def test_the_command_runs_a_script_with_its_arguments_and_its_spawned_workers(write):
    write("project.model", "import DCNv3, pkg_resources\nversion = pkg_resources.get_distribution('DCNv3').version")
    script = write(
        "train",
        """
        import multiprocessing, sys
        from project import model
        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=print, args=(model.version, *sys.argv[1:]))
            worker.start()
            worker.join()
            sys.exit(3 + worker.exitcode)
        """,
    )
    command = [sys.executable, "-m", "numbadcn", "run", script, "--force", "-m"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=False)
    assert (done.returncode, done.stdout) == (3, "1.1 --force -m\n"), done.stderr
