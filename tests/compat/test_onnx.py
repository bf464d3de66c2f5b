"""A codebase's own `autograd.Function` over a stand-in exports to ONNX, and onnxruntime gives the same values."""

import io

import pytest

torch, runtime = pytest.importorskip("torch"), pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

from numbadcn.compat._stand_ins import STAND_INS  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
STEPS, LEVELS = (3, 3, 1, 1, 1, 1, 1, 1), [torch.tensor([[4, 6], [2, 3]]), torch.tensor([0, 24])]
CALLS = {  # the operands, or their shapes, and the numbers that follow them
    "ms_deform_attn_forward": ([(1, 30, 2, 4), *LEVELS, (1, 5, 2, 2, 3, 2), (1, 5, 2, 2, 3)], (64,)),
    "dcn_v2_forward": ([(1, 2, 4, 5), (3, 2, 3, 3), (3,), (1, 18, 4, 5), (1, 9, 4, 5)], (*STEPS, 1)),
}
EXT = STAND_INS["_ext"] | STAND_INS["detrex._C"]


@pytest.mark.parametrize("way", ["traced", "dynamo", "from a program"])
@pytest.mark.parametrize("name", CALLS)
def test_a_function_over_a_stand_in_exports(name, way):
    """Deformable DETR's `assert` on its sizes makes the exporter go by way of a strict program."""
    operands, numbers = CALLS[name]

    class Wrapper(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            return EXT[name](*tensors, *numbers)

    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return Wrapper.apply(*tensors)

    example, given = (tuple(each if torch.is_tensor(each) else torch.rand(each) for each in operands) for _ in "12")
    model, file = Model().eval(), io.BytesIO()
    if way == "traced":
        torch.onnx.export(model, example, file, dynamo=False, opset_version=19)
    else:
        source = model if way == "dynamo" else torch.export.export(model, example, strict=True)
        file.write(torch.onnx.export(source, example, dynamo=True, verbose=False).model_proto.SerializeToString())
    session = runtime.InferenceSession(file.getvalue())
    (found,) = session.run(
        None, {each.name: value.numpy() for each, value in zip(session.get_inputs(), given, strict=True)}
    )
    torch.testing.assert_close(torch.from_numpy(found), model(*given))
