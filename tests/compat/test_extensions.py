"""Each function of a compiled module, called as its codebase calls it, against torchvision or our own function."""

import pytest

torch = pytest.importorskip("torch")
vision, ours = pytest.importorskip("torchvision.ops"), pytest.importorskip("numbadcn.torch")

from numbadcn.compat._stand_ins import STAND_INS  # noqa: E402
from numbadcn.torch.conversion.originals import BY_NAME  # noqa: E402
from tests.torch.test_tensors import everywhere  # noqa: E402

pytestmark, assert_close = everywhere, torch.testing.assert_close
GEOMETRY = 3, 2, 2, 1, 1, 0, 1, 2  # the kernel, stride, padding and dilation, each as (y, x)


def run(function, device, *shapes):
    """The operands, the result, a gradient for it, and theirs."""
    torch.manual_seed(0)
    leaves = [torch.randn(shape).double().to(device).requires_grad_() for shape in shapes]
    grad = torch.randn_like(result := function(*leaves))
    return [each.detach() for each in leaves], result.detach(), grad, list(torch.autograd.grad(result, leaves, grad))


def convolved(device, count):
    def convolve(input, offset, weight, bias=None, mask=None):
        return vision.deform_conv2d(input, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask)

    return run(convolve, device, *[(2, 4, 5, 6), (2, 24, 3, 4), (6, 2, 3, 2), (6,), (2, 12, 3, 4)][:count])


def test_dcnv2s_convolution(device):
    ((input, offset, weight, bias, mask), result, grad, grads), ext = convolved(device, 5), STAND_INS["_ext"]
    with torch.autocast(device, torch.bfloat16):
        assert ext["dcn_v2_forward"](input.float(), weight, bias, offset, mask, *GEOMETRY, 2).dtype == torch.float32
    assert_close(ext["dcn_v2_forward"](input, weight, bias, offset, mask, *GEOMETRY, 2), result)
    assert_close(
        ext["dcn_v2_backward"](input, weight, bias, offset, mask, grad, *GEOMETRY, 2),
        [grads[at] for at in (0, 1, 4, 2, 3)],
    )


@pytest.mark.parametrize("by_name", [False, True], ids=["basicsr", "mmcv"])
def test_the_convolutions_that_fill_tensors(device, by_name):
    def call(name, tensors, **numbers):
        STAND_INS["mmcv._ext"][name](*tensors, *() if by_name else numbers.values(), **numbers if by_name else {})

    (input, offset, weight), result, grad, grads = convolved(device, 3)
    numbers = {
        "kW": 2,
        "kH": 3,
        "dW": 1,
        "dH": 2,
        "padW": 0,
        "padH": 1,
        "dilationW": 2,
        "dilationH": 1,
        "group": 2,
        "deformable_group": 2,
    }
    output, found = torch.empty_like(result), list(map(torch.zeros_like, grads))
    call("deform_conv_forward", (input, weight, offset, output, None, None), **numbers, im2col_step=2)
    call("deform_conv_backward_input", (input, offset, grad, *found[:2], weight, None), **numbers, im2col_step=2)
    call(
        "deform_conv_backward_parameters",
        (input, offset, grad, found[2], None, None),
        **numbers,
        scale=1,
        im2col_step=2,
    )
    assert_close([output, *found], [result, *grads])

    (input, offset, weight, bias, mask), result, grad, grads = convolved(device, 5)
    names = (f"{what}_{axis}" for what in ("kernel", "stride", "pad", "dilation") for axis in "hw")
    numbers = dict(zip(names, GEOMETRY, strict=True)) | {"group": 2, "deformable_group": 2, "with_bias": True}
    given, found = (input, weight, bias, None, offset, mask), list(map(torch.zeros_like, grads))
    call("modulated_deform_conv_forward", (*given, output, None), **numbers)
    call("modulated_deform_conv_backward", (*given, None, *(found[at] for at in (0, 2, 3, 1, 4)), grad), **numbers)
    assert_close([output, *found], [result, *grads])


def test_the_forks_that_return_their_results(device):
    (input, offset, weight, bias, mask), result, grad, grads = convolved(device, 5)
    ext, given = STAND_INS["DCN"], (input, weight, bias, offset, mask)
    assert_close(ext["modulated_deform_conv_forward"](*given, *GEOMETRY, 2, 2, 64), result)
    found = ext["modulated_deform_conv_backward"](*given, grad, *GEOMETRY, 2, 2, 64)
    assert_close(found, [grads[at] for at in (0, 1, 4, 2, 3)])

    def convolve(input, offset, weight, bias):
        return ours.deform_conv3d(input, offset, weight, bias, (1, 2, 1), (0, 1, 0), (1, 1, 2))

    shapes = (1, 2, 3, 4, 5), (1, 36, 2, 2, 3), (3, 2, 2, 3, 2), (3,)
    (input, offset, weight, bias), result, grad, grads = run(convolve, device, *shapes)
    ext, numbers = STAND_INS["D3D"], (2, 3, 2, 1, 2, 1, 0, 1, 0, 1, 1, 2, 1, 1, 64)
    assert_close(ext["deform_conv_forward"](input, weight, bias, offset, *numbers), result)
    assert_close(ext["deform_conv_backward"](input, weight, bias, offset, grad, *numbers), grads)


def test_offsets_that_are_larger_than_the_result_are_read_from_the_start_of_their_memory(device):
    """DyHead gives a strided layer the offsets of its input's size."""

    def as_the_kernel_reads(input, offset, weight, bias, mask):
        offset, mask = (each.flatten(1)[:, : len(each[0]) * 20].view(2, -1, 4, 5) for each in (offset, mask))
        return vision.deform_conv2d(input, offset, weight, bias, 2, 1, 1, mask)

    shapes = (2, 3, 7, 10), (2, 18, 7, 10), (4, 3, 3, 3), (4,), (2, 9, 7, 10)
    (input, offset, weight, bias, mask), result, grad, grads = run(as_the_kernel_reads, device, *shapes)
    ext, numbers = STAND_INS["_ext"], (3, 3, 2, 2, 1, 1, 1, 1, 1)
    assert_close(ext["dcn_v2_forward"](input, weight, bias, offset, mask, *numbers), result)
    found = ext["dcn_v2_backward"](input, weight, bias, offset, mask, grad, *numbers)
    assert_close(found, [grads[at] for at in (0, 1, 4, 2, 3)])

    def mmcvs(input, offset, weight, bias, mask):
        return BY_NAME["ModulatedDeformConv2dFunction"](input, offset, mask, weight, bias, 2, 1, 1, 1, 1)

    assert_close(run(mmcvs, device, *shapes)[1::2], (result, grads))
    with pytest.raises(ValueError, match="offset has shape"):
        ours.deform_conv2d(input, offset, weight, bias, 2, 1)
    with pytest.raises(ValueError, match="offset has shape"):
        mmcvs(input, offset[..., :1], weight, bias, mask)


def test_pooling(device):
    rois, ext = torch.tensor([[0.0, 1, 0, 6, 2]], device=device), STAND_INS["mmcv._ext"] | STAND_INS["_ext"]
    (input, offset), result, grad, grads = run(
        lambda x, offset: ours.deform_roi_pool(x, rois, offset, (2, 3), 0.5, 2, 0.2), device, (1, 2, 3, 4), (1, 2, 2, 3)
    )
    numbers = {"pooled_height": 2, "pooled_width": 3, "spatial_scale": 0.5, "sampling_ratio": 2, "gamma": 0.2}
    found = list(map(torch.zeros_like, (result, *grads)))
    ext["deform_roi_pool_forward"](input, rois, offset, found[0], **numbers)
    ext["deform_roi_pool_backward"](grad, input, rois, offset, *found[1:], **numbers)
    assert_close(found, [result, *grads])

    (input, offset), result, grad, grads = run(
        lambda x, offset: ours.deform_psroi_pool(x, rois, offset, 1, 2, 2, 1, 1, 2, 0.1),
        device,
        (1, 2, 3, 4),
        (1, 4, 1, 1),
    )
    output, count = ext["dcn_v2_psroi_pooling_forward"](input, rois, offset, 0, 1.0, 2, 1, 2, 1, 2, 0.1)
    assert_close(
        [output, *ext["dcn_v2_psroi_pooling_backward"](grad, input, rois, offset, count, 0, 1.0, 2, 1, 2, 1, 2, 0.1)],
        [result, *grads],
    )
    assert ext["dcn_v2_psroi_pooling_forward"](input, rois, offset[:0], 1, 1.0, 2, 1, 2, 1, 2, 0.1)[1].tolist() == [
        [[[4, 2]] * 2] * 2
    ]


def test_attention(device):
    tables = [torch.tensor(each, device=device) for each in ([[2, 3], [1, 2]], [0, 6])]
    ext = STAND_INS["mmcv._ext"] | STAND_INS["DCNv4.ext"]
    shapes = (1, 8, 2, 3), (1, 9, 2, 2, 4, 2), (1, 9, 2, 2, 4)
    (value, *rest), result, grad, grads = run(
        lambda value, *rest: ours.deform_attention(value, tables[0], *rest), device, *shapes
    )
    assert_close(ext["ms_deform_attn_forward"](value, *tables, *rest, im2col_step=64), result)
    assert_close(ext["ms_deform_attn_backward"](value, *tables, *rest, grad, 64), grads)
    ext["ms_deform_attn_backward"](
        value, *tables, *rest, grad, *(found := list(map(torch.zeros_like, grads))), im2col_step=64
    )
    assert_close(found, grads)

    def flash(value, packed):
        return ours.deform_attention(
            value, tables[0], packed[..., :16].view(shapes[1]), packed[..., 16:].view(shapes[2]), softmax=True
        )

    (value, packed), result, grad, grads = run(flash, device, shapes[0], (1, 9, 2, 24))
    assert_close(ext["flash_deform_attn_forward"](value, *tables, packed, 64, 4, 8, 32), result)
    assert_close(STAND_INS["DCNv4"]["FlashDeformAttnFunction"].apply(value, *tables, packed, 64, 4), result)
    assert_close(ext["flash_deform_attn_backward"](value, *tables, packed, grad, 64, 4, 1, 32), grads)


@pytest.mark.parametrize("later", [(), (1,)], ids=["version 1.0", "with no centre"])
def test_dcnv3_and_dcnv4(device, later):
    ext, taps = STAND_INS["DCNv3"] | STAND_INS["DCNv4.ext"], 3 - len(later)
    numbers, options = (3, 1, 2, 1, 1, 0, 1, 2, 2, 2, 1.5), ((3, 1), (2, 1), (1, 0), (1, 2), 2, 1.5, bool(later))
    given, result, grad, grads = run(
        lambda *given: ours.dcnv3(*given, *options), device, (1, 5, 4, 4), (1, 3, 4, 4 * taps), (1, 3, 4, 2 * taps)
    )
    assert_close(ext["dcnv3_forward"](*given, *numbers, 256, *later), result)
    assert_close(ext["dcnv3_backward"](*given, *numbers, grad, 256, *later), grads)
    given, result, grad, grads = run(
        lambda *given: ours.dcnv4(*given, *options), device, (1, 5, 4, 4), (1, 3, 4, 6 * taps)
    )
    assert_close(ext["dcnv4_forward"](*given, *numbers, 256, len(later), 8, 32, False), result)
    assert_close(STAND_INS["DCNv4"]["DCNv4Function"].apply(*given, *numbers, 256, len(later)), result)
    assert_close(ext["dcnv4_backward"](*given, *numbers, 256, grad, len(later), 1, 32, False), grads)
