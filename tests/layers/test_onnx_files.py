"""ONNX files that no exporter wrote: ONNX's own cases, random graphs, files that are refused, and damaged ones."""

import random
import subprocess
import sys
import warnings

import numpy as np
import pytest

from numbadcn import layers
from numbadcn.layers._onnx.refusals import TRANSLATIONS
from tests.cases import assert_close, random_array
from tests.formats.test_mutations import mutated

onnx = pytest.importorskip("onnx")
parser = pytest.importorskip("onnx.parser")


def model_of(body, inputs="float[N, 4, 6, 6] x", outputs="float[] y", opset=19, **weights):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> g ({inputs}) => ({outputs}) {{{body}}}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


@pytest.fixture
def load(tmp_path):
    def load(model):
        (path := tmp_path / "model.onnx").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        return layers.from_onnx(path)

    return load


# Each keeps the shape (N, 4, 6, 6). `a` and `b` are earlier arrays, and names that end in # are the step's own.
STEPS = [
    "y# = Conv<pads=[1, 1, 1, 1]>(a#, w3, bias)",
    'y# = Conv<auto_pad="SAME_UPPER", group=2>(a#, grouped)',
    "y# = Conv(a#, w1)",
    "c# = Concat<axis=1>(a#, b#)  y# = Conv(c#, w8, bias)",
    "p# = Pad(a#, margins)  y# = Conv(p#, w3)",
    "y# = BatchNormalization(a#, bias, bias, bias, positive)",
    *(f"y# = {name}(a#)" for name in ("Relu", "Relu", "Sigmoid", "LeakyRelu", "HardSwish", "Identity")),
    *(f"y# = {name}(a#, b#)" for name in ("Add", "Add", "Sub", "Mul", "Max")),
    "y# = Sum(a#, b#, x)",
    "y# = Sub(by_channel, a#)",
    "y# = Mul(a#, by_pixel)",
    "l#, r# = Split<axis=1, num_outputs=2>(a#)  y# = Concat<axis=1>(r#, l#)",
    "l#, r# = Split<axis=3, num_outputs=2>(a#)  t# = Tanh(l#)  y# = Concat<axis=-1>(t#, r#)",
    "y# = Transpose<perm=[0, 1, 3, 2]>(a#)",
    "s# = Shape(b#)  t# = Transpose<perm=[0, 2, 3, 1]>(a#)  y# = Reshape(t#, s#)",
    "m# = GlobalAveragePool(a#)  c# = Conv(m#, w1)  g# = Sigmoid(c#)  y# = Mul(b#, g#)",
    "p# = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(a#)  y# = ConvTranspose<strides=[2, 2]>(p#, w2, bias)",
    'p# = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(a#)  y# = Resize<mode="linear">(p#, , twice)',
    "o# = Conv(b#, moves)  y# = DeformConv<pads=[1, 1, 1, 1]>(a#, w3, o#, bias)",
]
WEIGHTS = {
    **{f"w{side}": random_array(4, 4, side, side) / (2 * side) for side in (1, 2, 3)},
    **{"w8": random_array(4, 8, 1, 1) / 3, "grouped": random_array(4, 2, 2, 3) / 3, "bias": random_array(4)},
    **{"by_channel": random_array(4, 1, 1), "by_pixel": random_array(6, 6), "positive": random_array(4) ** 2 + 1},
    **{"moves": random_array(18, 4, 1, 1) / 4, "twice": np.float32([1, 1, 2, 2]), "margins": [0, 0, 2, 0, 0, 0, 0, 2]},
}


def random_model(seed, count=12):
    pick, names, lines = random.Random(seed), ["x"], []
    for number in range(count):
        a, b = pick.choice(names[-2:]), pick.choice(names)
        lines.append(pick.choice(STEPS).replace("a#", a).replace("b#", b).replace("#", str(number)))
        names.append(f"y{number}")
    outputs = ", ".join(f"float[] {name}" for name in dict.fromkeys([*names[:-3:-1], pick.choice(names[1:])]))
    return model_of("\n".join(lines), outputs=outputs, **WEIGHTS)


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_against_onnxruntime(load, seed):
    runtime, model, images = pytest.importorskip("onnxruntime"), random_model(seed), random_array(1 + seed % 3, 4, 6, 6)
    (options := runtime.SessionOptions()).log_severity_level = 3
    expected = runtime.InferenceSession(model.SerializeToString(), options).run(None, {"x": images})
    for pair in zip(load(model)(images), expected, strict=True):
        assert_close(*pair)


@pytest.mark.slow
def test_each_of_onnxs_own_cases_is_right_or_refused(load):
    with warnings.catch_warnings(action="ignore"):
        cases, right = pytest.importorskip("onnx.backend.test.case.node").collect_testcases(None), set()
    for case in cases:
        (given, expected), graph = case.data_sets[0] if case.data_sets else ([], []), case.model and case.model.graph
        if not (given and all(isinstance(each, np.ndarray | np.generic) for each in (*given, *expected))):
            continue
        if given[0].dtype != np.float32 or any(each.dtype != np.float32 for each in expected):
            continue
        constants = zip(graph.input[1:], given[1:], strict=True)
        graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(each), port.name) for port, each in constants)
        try:
            results = load(case.model)(given[0], backend="reference")
        except ValueError:
            continue
        for pair in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
            np.testing.assert_allclose(*pair, case.rtol, 1e-5, err_msg=case.name, strict=True)
        right |= {node.op_type for node in graph.node}
    assert {"Conv", "ConvTranspose", "DeformConv", "Resize", "GridSample", "MaxPool", "Gemm", "Pad"} < right
    assert len(right & TRANSLATIONS.keys()) > 50


def test_one_error_lists_every_node_that_is_refused(load):
    body = """
        a = Softmax(x)  b = Softmax(a)  c = Softmax(b)  d = Softmax(c)  e = Relu(d)
        norm = InstanceNormalization(e, bias, bias)
        mean = ReduceMean(x, zero)
        y = mine.Special(norm, mean)
        unused = Hardmax(x)
    """
    with pytest.raises(ValueError, match=r"model\.onnx.* 7 node") as error:
        load(model_of(body, zero=[0], bias=WEIGHTS["bias"]))
    assert str(error.value).splitlines()[1:] == [
        "  Softmax: 'a', 'b', 'c' and 1 more",
        "  InstanceNormalization: 'norm'",
        "  ReduceMean along the batch: 'mean'",
        "  mine.Special: 'y'",
    ]


REFUSED = [
    (model_of("y = Conv(x, x)"), "Conv whose operand 1 is not a constant"),
    (model_of('y = Conv<auto_pad="SAME_LOWER">(x, w2)', **WEIGHTS), "Conv with auto_pad='SAME_LOWER'"),
    (model_of("y = Conv(x, w8)", **WEIGHTS), r"Conv 'y': input has shape \(2, 4, 6, 6\); expected \(N, 8, H, W\)"),
    (model_of("y = Concat<axis=0>(x, x)"), "Concat along the batch"),
    (model_of("y = Transpose<perm=[1, 0, 2, 3]>(x)"), "Transpose that moves the batch"),
    (model_of("y = Reshape(x, s)", s=[1, -1]), "Reshape that mixes the items"),
    (model_of("y = Add(x, c)", "float[2, 3] x", c=random_array(2, 3)), "a constant that differs along the batch"),
    (model_of('y = Resize<mode="linear", antialias=1>(x, , twice)', **WEIGHTS), "Resize with antialias=1"),
    (model_of("p, i = MaxPool<kernel_shape=[2, 2]>(x)  y = Cast<to=1>(i)"), "MaxPool whose second result is used"),
    (model_of("i = Cast<to=7>(x)  y = Cast<to=1>(i)"), "Cast with to='int64'"),
    (model_of("i = Div(x, x)  y = Cast<to=1>(i)", "int32[N, 4] x"), "Div of an input that has not been cast"),
    (model_of("y = Less(x, x)", outputs="bool[] y"), "output 'y' is bool"),
    (model_of("c = ConstantOfShape(s)  y = Add(x, c)", s=[2**10] * 4), "over 2..28 elements"),
    (model_of("y = Relu(x)", opset=9), "has opset 9; expected 11 or later"),
    (model_of("y = Relu(z)"), "damaged.* reads 'z', which nothing before it makes"),
    (model_of("y = Relu(x)  y = Relu(x)"), "damaged.* 'y' is made twice"),
    (model_of("y = Conv(x)"), "damaged.* input size 1"),
    (b"", "damaged, or is not an ONNX file"),
    (b"PK\3\4 a checkpoint", "damaged, or is not an ONNX file"),
]


@pytest.mark.parametrize(("model", "message"), REFUSED, ids=[row[1] for row in REFUSED])
def test_a_refusal_names_the_file_and_the_reason(load, model, message):
    with pytest.raises(ValueError, match=rf"(?s)model\.onnx.*{message}"):
        load(model)


def test_several_inputs_of_which_one_has_bytes(load):
    model = load(model_of("f = Cast<to=1>(x)  y = Mul(f, gain)", "uint8[1, 3, H, W] x, float[1, 3, 1, 1] gain"))
    pixels, gains = np.arange(120, dtype=np.uint8).reshape(2, 3, 4, 5), random_array(2, 3, 1, 1)
    assert (model.input_names, model.input_shapes) == (("x", "gain"), ((None, 3, None, None), (None, 3, 1, 1)))
    assert_close(model(pixels, gains), pixels * gains.astype("f8"))


def test_weights_in_another_file(tmp_path, load):
    images, expected = random_array(2, 4, 6, 6), load(random_model(0))
    (tmp_path / "apart").mkdir()
    path, weights = tmp_path / "apart/model.onnx", tmp_path / "apart/weights"
    onnx.save(random_model(0), path, save_as_external_data=True, location=weights.name, size_threshold=0)
    np.testing.assert_array_equal(layers.from_onnx(path)(images), expected(images))
    for damage in (lambda: weights.write_bytes(weights.read_bytes()[:99]), weights.unlink):
        damage()
        with pytest.raises(ValueError, match=r"model\.onnx is damaged"):
            layers.from_onnx(path)


def test_a_missing_file_or_package(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        layers.from_onnx(tmp_path / "absent.onnx")
    program = "import sys, numbadcn; sys.modules['onnx'] = None; numbadcn.layers.from_onnx('absent.onnx')"
    assert (
        b"pip install 'numbadcn[onnx]'" in subprocess.run([sys.executable, "-c", program], capture_output=True).stderr
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_random_damage_gives_a_clear_error_or_a_layer_that_runs(load, seed):
    model, pick, refused = random_model(seed), random.Random(seed), 0
    whole, nodes = model.SerializeToString(), sum(node.ByteSize() for node in model.graph.node)
    for _ in range(500):
        at = pick.choice([pick.randrange(nodes), pick.randrange(len(whole))])  # one byte leaves it readable more often
        try:
            layer = load(pick.choice([mutated(whole, pick), whole[:at] + bytes([pick.randrange(9)]) + whole[at + 1 :]]))
        except ValueError as error:
            assert "model.onnx" in str(error)
            refused += 1
            continue
        if layer.input_shapes == ((None, 4, 6, 6),):
            assert len(layer(random_array(1, 4, 6, 6), backend="reference")) == len(layer.output_names)
    assert 100 < refused < 500
