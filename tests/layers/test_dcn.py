"""tkDNN's layer and TensorRT's plugin, with their files."""

import struct

import numpy as np
import pytest
from scipy.special import expit

import numbadcn as nd
from numbadcn import viz
from numbadcn.layers import DCN, DCNv2Plugin, Sequential
from tests.cases import assert_close, batch_norm, channels_last, normalised, random_array

EXACT = {"backend": "reference"}


def arrays(channels=4, filters=5, kernel=(2, 3), groups=1, each=3, dtype="float32"):
    moves, scale = each * groups * np.prod(kernel), (channels * np.prod(kernel)) ** -0.5
    shapes = (filters, channels, *kernel), (filters,), (moves, channels, *kernel), (moves,)
    return [(scale * random_array(*shape)).astype(dtype) for shape in shapes]


def by_operations(image, weight, bias, offset_weight, offset_bias, each=3, **geometry):
    predicted = nd.conv2d(image := image.astype("f8"), offset_weight, offset_bias, **geometry, **EXACT)
    offset, logits = np.split(predicted, [2 * predicted.shape[1] // each], axis=1)
    return nd.deform_conv2d(image, offset, weight, bias, mask=expit(logits) if each == 3 else None, **geometry, **EXACT)


@pytest.mark.parametrize(("dtype", "each", "groups"), [("float32", 3, 2), ("float16", 3, 1), ("float64", 2, 1)])
def test_the_layer(runner, dtype, each, groups):
    given, norm = arrays(8, groups=groups, each=each, dtype=dtype), batch_norm(5)
    geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    image = channels_last(random_array(2, 8, 3, 4).astype(dtype))
    result = runner(DCN(*given, **geometry, offset_groups=groups, batch_norm=norm, activation="relu"), input=image)
    assert result.dtype == dtype
    assert_close(result, np.maximum(normalised(by_operations(image, *given, each, **geometry), norm), 0))


def test_a_float16_layer_keeps_its_offsets_in_float32(runner):
    """float16 has no 1024.25."""
    layer = DCN(np.ones((1, 1, 1, 1)), None, np.zeros((2, 1, 1, 1)), np.array([0, 1024.25]), stride=2000)
    assert runner(layer, input=(np.arange(1030) % 2).astype("f2").reshape(1, 1, 1, -1)).item() == 0.25


def test_its_offsets_can_be_viewed():
    given, image = arrays(4, 4, (3, 3)), random_array(1, 4, 5, 6)
    layer = DCN(*given, padding=1)
    offset, mask = layer.offsets(image)
    assert_close(nd.deform_conv2d(image, offset, *given[:2], padding=1, mask=mask), layer(image).astype("f8"))
    first, second = viz.record(Sequential(layer, layer), image)
    assert (first.name, second.name) == ("Sequential[0]", "Sequential[1]")
    np.testing.assert_array_equal(second.offset, layer.offsets(layer(image))[0])
    assert isinstance(viz.explore(layer, image), viz.Explorer)


SIZES = {"in_channels": 4, "out_channels": 5, "kernel_size": (2, 3), "stride": 2, "padding": 1, "offset_groups": 2}


def tkdnn_files(folder, normed):
    (weight, first, *moves), norm = arrays(groups=2), batch_norm(5)
    main = [weight, first, norm.bias, *[norm.weight, norm.running_mean, norm.running_var] * normed]
    paths = folder / "deconv-0.bin", folder / "deconv-0-conv_offset_mask.bin"
    for path, parts in zip(paths, (main, moves), strict=True):
        path.write_bytes(b"".join(part.astype("<f4").tobytes() for part in parts))
    return paths


@pytest.mark.parametrize("normed", [False, True])
def test_tkdnn_files_are_read_and_written_back(tmp_path, normed):
    paths, image, norm = tkdnn_files(tmp_path, normed), random_array(2, 4, 5, 6), batch_norm(5)
    layer = DCN.from_tkdnn(*paths, **SIZES, batch_norm=normed)
    plain = by_operations(image, *arrays(groups=2), stride=2, padding=1)
    assert_close(layer(image), normalised(plain, norm) if normed else plain + norm.bias[:, None, None])
    layer.to_tkdnn(*(copies := (tmp_path / "a", tmp_path / "b")))
    assert [path.read_bytes() for path in copies] == [path.read_bytes() for path in paths]


def test_another_eps_survives_tkdnn(tmp_path):
    weight, _, moves, _ = arrays(groups=2)
    layer = DCN(weight, None, moves, None, 2, 1, offset_groups=2, batch_norm=batch_norm(5, eps=0.1))
    layer.to_tkdnn(*(paths := (tmp_path / "a", tmp_path / "b")))
    image = random_array(1, 4, 5, 6)
    assert_close(DCN.from_tkdnn(*paths, **SIZES, batch_norm=True)(image), layer(image).astype("f8"))


def test_wrong_tkdnn_files_are_named(tmp_path):
    main, offset = tkdnn_files(tmp_path, normed=True)
    with pytest.raises(ValueError, match=r"deconv-0\.bin: 60 surplus bytes follow entry 'b2'.*batch_norm"):
        DCN.from_tkdnn(main, offset, **SIZES, batch_norm=False)
    with pytest.raises(ValueError, match=r"deconv-0\.bin: entry 'weight' .* cut short"):
        DCN.from_tkdnn(main, offset, **SIZES | {"out_channels": 2**29}, batch_norm=True)
    offset.write_bytes(offset.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"conv_offset_mask\.bin: entry 'offset bias' .* cut short"):
        DCN.from_tkdnn(main, offset, **SIZES, batch_norm=True)


def test_a_failed_write_leaves_both_files(tmp_path):
    (main := tmp_path / "main.bin").write_bytes(b"old")
    with pytest.raises(FileNotFoundError):
        DCN(*arrays()).to_tkdnn(main, tmp_path / "nowhere" / "offset.bin")
    with pytest.raises(ValueError, match="expected a mask, one weight group and no dilation"):
        DCN(*arrays(each=2)).to_tkdnn(main, tmp_path / "offset.bin")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def state_dict(predictor, norm=None, biased=True, **sizes):
    weight, bias, *moves = arrays(kernel=(3, 3), **sizes)
    state = {"m.conv2.weight": weight, f"{predictor}.weight": moves[0], f"{predictor}.bias": moves[1]}
    statistics = {f"{norm}.{name}": value for name, value in vars(batch_norm(5)).items() if norm and name != "eps"}
    return state | statistics | ({"m.conv2.bias": bias} if biased else {})


@pytest.mark.parametrize(
    ("predictor", "norm", "sizes", "options"),
    [
        ("m.conv2.conv_offset_mask", "m.actf.0", {"groups": 2, "channels": 6}, {"batch_norm": "m.actf.0"}),
        ("m.conv2.conv_offset", None, {"each": 2, "biased": False}, {"dilation": 2}),
        ("m.conv2.conv_offset", None, {"each": 2, "groups": 3, "channels": 6, "biased": False}, {"offset_groups": 3}),
        ("m.conv2_offset", "m.conv2.norm", {"groups": 2, "biased": False}, {"stride": 2}),
    ],
    ids=["CenterNet", "mmcv", "mmcv, 54 filters", "detectron2"],
)
def test_state_dicts(predictor, norm, sizes, options):
    state, image = state_dict(predictor, norm, **sizes), random_array(1, sizes.get("channels", 4), 5, 6)
    given = [state.get(f"{name}.{part}") for name in ("m.conv2", predictor) for part in ("weight", "bias")]
    geometry = {
        "stride": options.get("stride", 1),
        **dict.fromkeys(("padding", "dilation"), options.get("dilation", 1)),
    }
    expected = by_operations(image, *given, sizes.get("each", 3), **geometry)
    result = DCN.from_state_dict(state, "m.conv2.", **options)(image)
    assert_close(result, normalised(expected, batch_norm(5)) if norm else expected)


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        (
            state_dict("m.conv2_offset", groups=2, channels=6, biased=False),
            {},
            "2 if the layer has a mask, or 3 if not",
        ),
        (state_dict("m.other"), {}, "there is no offset convolution"),
        (state_dict("m.conv2.conv_offset_mask"), {"dilation": 2}, "CenterNet never dilates"),
        (state_dict("m.conv2_offset"), {"batch_norm": "m.bn"}, "entry 'm.bn.weight' is missing"),
        (state_dict("m.conv2_offset"), {"offset_groups": 2}, "under 'm.conv2': offset_weight has shape"),
        ({"x.m.conv2.weight": 0}, {}, "entry 'm.conv2.weight' is missing; the nearest is 'x.m.conv2.weight'"),
    ],
)
def test_wrong_state_dicts_are_named(state, options, message):
    with pytest.raises(ValueError, match=message):
        DCN.from_state_dict(state, "m.conv2", **options)


def test_against_torchvision(torch):
    ops = pytest.importorskip("torchvision.ops")
    state = {name: torch.from_numpy(array) for name, array in state_dict("m.conv2.conv_offset_mask", groups=2).items()}
    image, (weight, *moves, bias) = torch.randn(3, 4, 7, 8), state.values()
    first, second, logits = torch.conv2d(image, *moves, padding=1).chunk(3, dim=1)
    expected = ops.deform_conv2d(image, torch.cat((first, second), 1), weight, bias, padding=1, mask=logits.sigmoid())
    torch.testing.assert_close(DCN.from_state_dict(state, "m.conv2")(image), expected)


WEIGHT, BIAS = arrays(kernel=(2, 2))[:2]
FIELDS = {"out_channels": 5, "kernel": 2, "deformable_group": 2, "dilation": 2, "padding": 1, "stride": 2}
BLOB = struct.pack("<12i80fi5f", 4, 5, 8, 3, 4, *FIELDS.values(), 80, *WEIGHT.ravel(), 5, *BIAS)


def test_the_plugin(runner):
    image, raw = random_array(2, 4, 3, 4), random_array(2, 24, 2, 2)
    expected = nd.deform_conv2d(image.astype("f8"), raw[:, :16], WEIGHT, BIAS, 2, 1, 2, expit(raw)[:, 16:], **EXACT)
    plugin, offset, mask = DCNv2Plugin.deserialize(BLOB), raw.copy(), channels_last(expit(raw))
    offset[:, 16:] = mask[:, :16] = np.nan
    assert_close(runner(plugin, input=image, offset=offset, offset_mask=mask), expected)
    assert plugin.serialize() == BLOB


def test_a_plugin_from_fields():
    fields = {name: np.int32([value]) for name, value in FIELDS.items()} | {"weight": WEIGHT.ravel(), "bias": BIAS}
    plugin = DCNv2Plugin.from_fields(fields)
    assert plugin.serialize((4, 5, 8)) == plugin.serialize((9, 4, 5, 8)) == BLOB
    assert (plugin.output_shape((4, 5, 8)), plugin.output_shape((9, 4, 5, 8))) == ((5, 3, 4), (9, 5, 3, 4))
    assert viz.record(plugin, np.ones((1, 4, 3, 4)), *np.ones((2, 1, 24, 2, 2)))[0].groups == 2
    with pytest.raises(ValueError, match=r"input_shape is None; expected \(C, H, W\)"):
        plugin.serialize()
    with pytest.raises(ValueError, match="fields has no 'kernel' and 'size'"):
        DCNv2Plugin.from_fields({name.replace("kernel", "size"): value for name, value in fields.items()})
    with pytest.raises(ValueError, match=r"offset_mask has shape \(1, 8, 2, 2\); expected \(1, 24, 2, 2\)"):
        plugin(np.ones((1, 4, 3, 4)), np.ones((1, 24, 2, 2)), np.ones((1, 8, 2, 2)))


def test_every_damaged_blob_is_refused_or_whole():
    for damaged in (*(BLOB[:kept] for kept in range(len(BLOB))), BLOB + b"\0"):
        with pytest.raises(ValueError, match=r"plugin blob: .*(cut short|surplus)"):
            DCNv2Plugin.deserialize(damaged)
    for field in range(12):
        for value in (-1, 0, 3, 2**31 - 1):
            if (damaged := BLOB[: 4 * field] + struct.pack("<i", value) + BLOB[4 * field + 4 :]) != BLOB:
                with pytest.raises(ValueError, match="plugin blob: "):
                    DCNv2Plugin.deserialize(damaged)
