"""Records what a release promises: its public interface, and a small file of every format that it writes.

With the release first on the path, and the oldest PyTorch that it supports: `python record.py FOLDER`.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import pickle
import re
import sys
from pathlib import Path

import numpy as np

import numbadcn as nd
from numbadcn import layers
from numbadcn.cli import main

_PACKAGES = "compat", "formats", "layers", "models", "torch", "viz", "viz.fields"
MODULES = ["numbadcn", *(f"numbadcn.{name}" for name in _PACKAGES)]
COMMANDS = "demo", "classify", "doctor", "compile", "run"
# What the docs and notebooks import, and what a copy of one of the readable kernels does.
ALSO_IMPORTED = {
    "numbadcn.cuda.emulator": ["launch"],
    "numbadcn.cuda.kernels.floats": ["narrow", "unity", "widen"],
    "numbadcn.cuda.kernels.lowering": ["Value", "device"],
    **{f"numbadcn.cuda.kernels.{name}": [name] for name in ("deform_im2col", "var_im2col", "im2col3d", "col2im3d")},
}
TKDNN = {"in_channels": 4, "out_channels": 3, "offset_groups": 2, "batch_norm": True, "activation": "relu"}


def parameters(value):
    """Each as [name, kind] or [name, kind, default]; or `None` for what is not a function of ours."""
    value = getattr(value, "py_func", value)
    if not callable(value) or not (getattr(value, "__module__", None) or "").startswith("numbadcn"):
        return None
    if isinstance(value, type) and issubclass(value, BaseException | tuple) and not hasattr(value, "_fields"):
        return None
    found = inspect.signature(value).parameters.values()
    return [[each.name, each.kind.name, *[repr(each.default)] * (each.default is not each.empty)] for each in found]


def members(kind):
    """The public names that numbadcn, and not a library under it, gives a class."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("numbadcn")]
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    names = {*fields, *(name for base in own for name in vars(base))}
    return sorted(name for name in names if name == "__call__" or not name.startswith("_"))


def interface(module_name):
    module, found = importlib.import_module(module_name), {}
    for name in ALSO_IMPORTED.get(module_name) or module.__all__:
        found[name] = parameters(value := getattr(module, name))
        for member in members(value) if isinstance(value, type) else []:
            found[f"{name}.{member}"] = parameters(getattr(value, member, None))
    return found


def flags(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text.getvalue())))


def torch_model():
    """Every module that takes and gives one tensor, on (N, 4, 6, 6)."""
    import torch
    from torch import nn

    ours = nd.torch
    flat = nn.Sequential(
        ours.DCN(4, 4, 3, padding=1, deformable_groups=2, activation="relu"),
        ours.make_deformable(nn.Conv2d(4, 4, 3, padding=1), modulated=True),
    )
    volume = nn.Sequential(ours.Conv3d(2, 2, 3, padding=1), ours.ConvTranspose3d(2, 2, 1))
    mixers = nn.Sequential(ours.DCNv3(6, groups=2, offset_scale=1.5), ours.DCNv4(6, groups=2, remove_center=True))
    model = nn.Sequential(flat, nn.Unflatten(1, (2, 2)), volume, nn.Flatten(1, 2), mixers)
    torch.manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


def write_numpy(folder, arrays):
    random = np.random.default_rng(0)

    def draw(*shape):
        return random.normal(0, 0.3, shape).astype(np.float32)

    arrays |= {"image": draw(2, 4, 6, 6), "offset": draw(2, 54, 6, 6), "weight": draw(3, 4, 3, 3)}
    image, offset, weight = arrays.values()
    nd.formats.write_wts(folder / "weights.wts", {"weight": weight})
    norm = layers.BatchNorm(1 + draw(3), draw(3), draw(3), 1 + draw(3) ** 2)
    moves = draw(54, 4, 3, 3), draw(54)
    dcn = layers.DCN(weight, draw(3), *moves, padding=1, offset_groups=2, batch_norm=norm, activation="relu")
    dcn.to_tkdnn(folder / "tkdnn.bin", folder / "tkdnn_offset.bin")
    plugin = layers.DCNv2Plugin(out_channels=3, kernel=3, deformable_group=2, padding=1, weight=weight, bias=draw(3))
    (folder / "plugin.blob").write_bytes(plugin.serialize((4, 6, 6)))

    pools = layers.Concat(layers.MaxPool2d(2), layers.AvgPool2d(2))
    heads = layers.Concat(layers.GlobalAvgPool2d(), layers.GlobalMaxPool2d())
    volumes = layers.Conv3d(draw(2, 2, 1, 3, 3)), layers.ConvTranspose3d(draw(2, 1, 2, 2, 2), stride=2)
    stored = {
        "network": layers.Sequential(dcn, layers.Conv2d(draw(2, 3, 1, 1)), pools, heads, layers.Linear(draw(5, 8))),
        "volumes": layers.Sequential(*volumes),
        "plugin": plugin,
        "var_conv": layers.VarConv2d(weight, stride=2),
        "ragged": nd.Ragged.from_list([image[0], image[1, :, :2]]),
        "regions": nd.im2col3d_regions((1, 2, 4, 6, 6), 2),
        "gradients": nd.Gradients(weight=weight),
        "route": nd.Route("cpu"),
        "view": nd.viz.Layer(offset[:, :18], 3, padding=1, weight=weight),
        "volume view": nd.viz.Volume(offset[:, None, :2].swapaxes(1, 2), 1, axes="yx"),
        "functions": [each for each in map(vars(nd).get, nd.__all__) if inspect.isfunction(each)],
    }
    (folder / "objects.pickle").write_bytes(pickle.dumps(stored))
    arrays |= {"tkdnn": dcn(image), **use_objects(stored, arrays)}


def use_objects(stored, arrays):
    image, offset = arrays["image"], arrays["offset"]
    return {
        "network": stored["network"](image),
        "volumes": stored["volumes"](image[None]),
        "plugin": stored["plugin"](image, offset, abs(offset)),
        "var_conv": stored["var_conv"](stored["ragged"]).data,
        "regions": nd.raster(image, stored["regions"], 1200),
        "gradients": stored["gradients"].weight,
        "view": nd.viz.trace([stored["view"]] * 2, (2, 3), exact=True).weights,
        "volume view": stored["volume view"].points(),
    }


def use_modules(modules, arrays):
    """The modules that are given their offsets."""
    import torch

    image, offset = (torch.from_numpy(arrays[name]) for name in ("image", "offset"))
    return {
        "DeformConv2d": modules["DeformConv2d"](image, offset[:, :18]),
        "DeformConv3d": modules["DeformConv3d"](image[:, :, None], offset[:, :18, None]),
        "VarConv2d": modules["VarConv2d"](nd.Ragged.from_list([image[0], image[1, :, :2]])).data,
    }


def export(model, image, path):
    import torch

    program = torch.export.export(model, (image,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names this machine's files
    torch.export.save(program, path)


def family_modules():
    """Those that came with users' rules, in 0.2.0."""
    import torch

    ours, rules = (
        nd.torch,
        {
            "interpolation": nd.interpolation(lambda t: np.sinc(t) * np.sinc(t / 2), width=4, normalize=True),
            "border": (nd.border(lambda index, size: np.where(index >= size, index % size, index)), "reflect"),
        },
    )
    torch.manual_seed(0)
    modules = {
        "rule": ours.DCN(4, 4, 3, padding=1, **rules),
        "signal": ours.DCN1d(4, 2, 3, interpolation="cubic"),
        "volume": ours.DCN3d(2, 2, 2, border="circular"),
        "transposed": ours.DeformConvTranspose2d(4, 2, 1, stride=2),
        "attention": ours.MSDeformAttn(4, 1, 2, 2),
        "boxes": ours.ModulatedDeformRoIPoolPack(2, 4, 8),
        "parts": ours.DCNPooling(1.0, 2, 4, False, trans_std=0.1, deform_fc_dim=8),
    }
    for parameter in (modules := torch.nn.ModuleDict(modules)).parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return modules


def as_one(modules):
    """A model that gives all their results for an image, as one vector."""
    import torch

    class Family(torch.nn.ModuleDict):
        def forward(self, image):
            tokens, boxes = image.flatten(2).mT, image.new_tensor([[0, 1, 0, 4, 5], [1, 2, 2, 5, 4]])
            results = [
                self["rule"](image),
                self["signal"](image.flatten(2)),
                self["volume"](image.unflatten(1, (2, 2))),
                self["transposed"](image, image[:, :2]),
                self["attention"](tokens, tokens[:, :, None, :2].sigmoid(), tokens, [(6, 6)]),
                self["boxes"](image, boxes),
                self["parts"](image, boxes),
            ]
            return torch.cat([each.flatten() for each in results])

    return Family(modules)


def write_family(folder, arrays):
    import torch

    modules, image = family_modules(), torch.from_numpy(arrays["image"])
    torch.save({"modules": modules, "state": modules.state_dict()}, folder / "family.pt")
    export(as_one(modules), image, folder / "family.pt2")
    arrays["family"] = as_one(modules)(image).detach().numpy()


def write_torch(folder, arrays):
    import torch

    model, image = torch_model(), torch.from_numpy(arrays["image"])
    modules = {
        "DeformConv2d": nd.torch.DeformConv2d(4, 2, 3, padding=1),
        "DeformConv3d": nd.torch.DeformConv3d(4, 2, (1, 3, 3), padding=(0, 1, 1), axes="yx"),
        "VarConv2d": nd.torch.VarConv2d(4, 2, 3),
    }
    torch.save(model.state_dict(), folder / "state_dict.pt")
    torch.save(modules | {"model": model}, folder / "modules.pt")
    export(model, image, folder / "program.pt2")
    results = use_modules(modules, arrays) | {"model": model(image)}
    arrays |= {name: result.detach().numpy() for name, result in results.items()}
    schemas = [str(each) for each in torch._C._jit_get_all_schemas() if each.name.startswith("numbadcn::")]
    (folder / "operators.txt").write_text("".join(f"{each}\n" for each in sorted(schemas)), "utf-8")


def write(folder):
    folder.mkdir()
    arrays = {}
    with nd.use_backend("reference"):
        write_numpy(folder, arrays)
        write_torch(folder, arrays)
        write_family(folder, arrays)
    np.savez_compressed(folder / "arrays.npz", **arrays)
    rows = [[module, *row] for module in [*MODULES, *ALSO_IMPORTED] for row in interface(module).items()]
    (folder / "interface.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    (folder / "flags.json").write_text(json.dumps({name: flags(name) for name in COMMANDS}) + "\n", "utf-8")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
