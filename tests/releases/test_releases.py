"""Programs written against any release keep working, and what it stored still opens. Each folder here is a release."""

import functools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import numbadcn as nd
from tests.releases import record

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.jsonl"))
POSITIONAL, VARIADIC = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"), ("VAR_POSITIONAL", "VAR_KEYWORD")
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def arrays(release):
    return dict(np.load(release / "arrays.npz"))


def breaks(then, now):
    """How some call that suited the parameters `then` would fail, or mean something else, `now`."""
    found, by_name = [], {each[0]: (place, *each[1:]) for place, each in enumerate(now)}
    for place, (name, kind, *default) in enumerate(then):
        if name not in by_name:
            found.append(f"{name} is gone")
            continue
        new_place, new_kind, *new_default = by_name.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind in POSITIONAL and new_place != place):
            found.append(f"{name} has moved")
        if default and new_default != default:
            found.append(f"{name} has another default")
    required = (name for name, (_, kind, *default) in by_name.items() if not default and kind not in VARIADIC)
    return found + [f"{name} is required" for name in required]


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (lambda a, b=1, e=0, *, c=2, d=3: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda a, e=0, b=1, *, c=2: 0, ["b has moved"]),
        (lambda a, *, b=1, c=2: 0, ["b has moved"]),
        (lambda a, b=2, *, c=2: 0, ["b has another default"]),
        (lambda a, b=1, *, c=2, d: 0, ["d is required"]),
    ],
    ids=range(6),
)
def test_a_break_is_noticed(later, expected):
    def earlier(a, b=1, *, c=2):
        pass

    earlier.__module__ = later.__module__ = "numbadcn"
    assert breaks(record.parameters(earlier), record.parameters(later)) == expected


@pytest.mark.parametrize("module", [*record.MODULES, *record.ALSO_IMPORTED])
def test_every_public_name_takes_the_same_calls(release, module):
    if module in ("numbadcn.torch", "numbadcn.compat"):
        pytest.importorskip("torch")
    rows = map(json.loads, (release / "interface.jsonl").read_text("utf-8").splitlines())
    then, now = {name: parameters for owner, name, parameters in rows if owner == module}, record.interface(module)
    assert then or (release.name, module) == ("0.1.0", "numbadcn.compat")
    assert then.keys() <= now.keys()
    assert not {name: found for name in then if then[name] and (found := breaks(then[name], now[name]))}


def test_every_command_keeps_its_flags(release):
    for command, flags in json.loads((release / "flags.json").read_text("utf-8")).items():
        assert set(flags) <= set(record.flags(command))


def test_weight_files(release, arrays, tmp_path):
    assert nd.formats.read_weights(release / "weights.wts")["weight"].tobytes() == arrays["weight"].tobytes()
    names = "tkdnn.bin", "tkdnn_offset.bin"
    layer = nd.layers.DCN.from_tkdnn(*(release / name for name in names), **record.TKDNN)
    assert_close(layer(arrays["image"]), arrays["tkdnn"])
    layer.to_tkdnn(*(tmp_path / name for name in names))
    assert all((tmp_path / name).read_bytes() == (release / name).read_bytes() for name in names)


def test_a_plugin_blob(release, arrays):
    plugin = nd.layers.DCNv2Plugin.deserialize(blob := (release / "plugin.blob").read_bytes())
    assert_close(plugin(arrays["image"], arrays["offset"], abs(arrays["offset"])), arrays["plugin"])
    assert plugin.serialize() == blob


def test_pickled_layers_batches_and_views(release, arrays):
    stored = pickle.loads((release / "objects.pickle").read_bytes())
    for name, result in record.use_objects(stored, arrays).items():
        assert_close(result, arrays[name], err_msg=name)
    assert stored["route"] == nd.Route("cpu")
    assert all(function is getattr(nd, function.__name__) for function in stored["functions"])


def test_a_state_dict(release, arrays, torch):
    model = record.torch_model()
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    model.load_state_dict(torch.load(release / "state_dict.pt"))
    assert_close(model(torch.from_numpy(arrays["image"])).detach(), arrays["model"])


def test_pickled_modules(release, arrays, torch):
    modules = torch.load(release / "modules.pt", weights_only=False)
    results = record.use_modules(modules, arrays) | {"model": modules["model"](torch.from_numpy(arrays["image"]))}
    for name, result in results.items():
        assert_close(result.detach(), arrays[name], err_msg=name)
    modules["model"].load_state_dict(torch.load(release / "state_dict.pt"))  # through its stored hooks


def test_an_exported_program_runs_and_trains(release, arrays, torch):
    import numbadcn.torch  # noqa: F401 (it registers the operators)

    images = [torch.from_numpy(arrays["image"]).requires_grad_() for _ in range(2)]
    result = torch.export.load(release / "program.pt2").module()(images[0])
    assert_close(result.detach(), arrays["model"])
    (result.sum() + torch.load(release / "modules.pt", weights_only=False)["model"](images[1]).sum()).backward()
    assert_close(images[0].grad, images[1].grad)


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda path: path.name)
def test_rules_and_the_rest_of_the_family(release, arrays, torch):
    stored, fresh = torch.load(release / "family.pt", weights_only=False), record.family_modules()
    for parameter in fresh.parameters():
        torch.nn.init.zeros_(parameter)
    fresh.load_state_dict(stored["state"])
    exported = torch.export.load(release / "family.pt2").module()
    for model in (record.as_one(stored["modules"]), record.as_one(fresh), exported):
        assert_close(model(torch.from_numpy(arrays["image"])).detach(), arrays["family"])


def test_the_old_operators_of_sensitive_pooling_take_ints_for_squares(torch):
    image, rois, offset = torch.randn(1, 8, 5, 6), torch.tensor([[0, 1.0, 0, 4, 3]]), torch.randn(1, 2, 1, 1)
    options = 1.0, 3, 2, 2, 1, 2, 0.1
    expected = nd.torch.deform_psroi_pool(image, rois, offset, *options)
    assert_close(torch.ops.numbadcn.deform_psroi_pool.default(image, rois, offset, *options, None), expected)
    given = expected, image, rois, offset, *options
    found = torch.ops.numbadcn.deform_psroi_pool_backward.default(*given, None, [True, False, True])
    assert_close(found[0], (gradients := nd.deform_psroi_pool_backward(*given)).input)
    assert_close(found[2], gradients.offset)


def test_the_operators_take_the_calls_that_exported_programs_hold(release, torch):
    import numbadcn.torch  # noqa: F401

    for then in map(torch._C.parse_schema, (release / "operators.txt").read_text("utf-8").splitlines()):
        if then.name.startswith("numbadcn::joined_conv"):  # `DCN` called it only where no program was being recorded
            continue
        now = getattr(torch.ops.numbadcn, then.name.removeprefix("numbadcn::")).default._schema
        assert now.is_backward_compatible_with(then), then.name
