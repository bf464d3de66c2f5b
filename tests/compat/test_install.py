"""`install`, on small stand-ins for other codebases that each test writes out."""

import copy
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
    assert "standing in for _ext, dcn_v2, deform_conv_cuda" in capsys.readouterr().err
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
    with pytest.raises(NotImplementedError, match=r"mmcv\._ext\.carafe_forward is missing"):
        importlib.import_module("mmcv._ext").carafe_forward(1)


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


def test_a_folder_with_no_init_file_does_not_stop_it(write, tmp_path):
    write("basicsr.ops.dcn.deform_conv", "from . import deform_conv_ext")
    (tmp_path / "basicsr" / "ops" / "__init__.py").unlink()
    assert "basicsr.ops.dcn.deform_conv_ext" in compat.install()
    assert importlib.import_module("basicsr.ops.dcn.deform_conv").deform_conv_ext.deform_conv_forward


@pytest.mark.parametrize(
    "line",
    [
        "from . import deform_conv_cuda as ext; forward = ext.modulated_deform_conv_cuda_forward",
        "from torch.utils.cpp_extension import load\n"
        "ext = load('deform_conv', sources=['src/deform_conv_ext.cpp']); forward = ext.modulated_deform_conv_forward",
    ],
    ids=["a sibling module", "built on import"],
)
def test_a_vendored_extension_runs_on_the_cpu_and_nothing_is_built(write, line):
    function = """
        class Convolve(torch.autograd.Function):
            @staticmethod
            def forward(ctx, input, offset, weight, mask):
                if not input.is_cuda:
                    raise NotImplementedError
                output = input.new_empty(len(input), len(weight), *input.shape[2:])
                forward(input, weight, None, None, offset, mask, output, None, 1, 1, 1, 1, 0, 0, 1, 1, 1, 1, False)
                return output
        """
    write("project.archs.deform_conv", f"import torch\n{line}\n{textwrap.dedent(function)}")
    compat.install(torchvision=False)
    found = importlib.import_module("project.archs.deform_conv").Convolve.apply(*GIVEN)
    torch.testing.assert_close(found, vision.deform_conv2d(*GIVEN[:3], mask=GIVEN[3]))


def test_fapns_layer_predicts_from_a_guide(write):
    compat.install(torchvision=False)
    layer = importlib.import_module("dcn_v2").DCN(2, 3, 3, 1, 1, deformable_groups=2, extra_offset_mask=True)
    torch.nn.init.normal_(layer.conv_offset_mask.weight)
    input, guide = torch.randn(2, 1, 2, 4, 5)
    *offsets, logits = layer.conv_offset_mask(guide).chunk(3, 1)
    expected = vision.deform_conv2d(input, torch.cat(offsets, 1), layer.weight, layer.bias, 1, 1, 1, logits.sigmoid())
    torch.testing.assert_close(copy.deepcopy(layer)([input, guide], None), expected)


@pytest.mark.slow
def test_processes_that_a_script_starts_have_the_stand_ins(write):
    """Lightning starts its ranks with `sys.executable`. Other programs are to load nothing more than they did."""
    write("project.model", "import MultiScaleDeformableAttention")
    script = write(
        "train",
        """
        import multiprocessing, os, subprocess, sys
        if __name__ == "__main__":
            os.chdir(os.path.dirname(__file__))
            for code in "import project.model", "import sys; assert not {'numbadcn', 'numpy'} & set(sys.modules)":
                subprocess.run([sys.executable, "-c", code], check=True)
            multiprocessing.set_forkserver_preload(["project.model"])
            code = "import sys; assert 'project.model' in sys.modules"
            worker = multiprocessing.get_context("forkserver").Process(target=exec, args=(code,))
            worker.start()
            worker.join()
            sys.exit(worker.exitcode)
        """,
    )
    command = [sys.executable, "-m", "numbadcn", "run", script]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=False)
    assert not done.returncode, done.stderr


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
