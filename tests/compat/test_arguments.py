"""An argument that would change the original's result is never ignored: it is refused, or the result is NaN."""

import pytest

torch = pytest.importorskip("torch")
ours = pytest.importorskip("numbadcn.torch")

from numbadcn.compat._stand_ins import STAND_INS  # noqa: E402
from numbadcn.torch.conversion.originals import BY_NAME  # noqa: E402

EXT = STAND_INS["mmcv._ext"] | STAND_INS["DCNv4.ext"] | STAND_INS["DCNv3"] | STAND_INS["_ext"] | BY_NAME
SIZES = [(4, 6), (2, 3)]


def attentions(device):
    torch.manual_seed(0)
    shapes = (1, 30, 2, 4), (1, 3, 2, 2, 4, 2), (1, 3, 2, 2, 4), (1, 3, 2, 24), (1, 3, 8)
    value, locations, weights, packed, grad = (torch.rand(shape).to(device) for shape in shapes)
    rest = {
        "ms_deform_attn_forward": (locations, weights, 64),
        "ms_deform_attn_backward": (locations, weights, grad, 64),
        "flash_deform_attn_forward": (packed, 64, 4, 8, 32),
        "flash_deform_attn_backward": (packed, grad, 64, 4, 1, 32),
        "MSDeformAttnFunction": (locations, weights, 64),
        "FlashDeformAttnFunction": (packed, 64, 4),
    }
    return {name: lambda *tables, name=name: EXT[name](value, *tables, *rest[name]) for name in rest}


@pytest.mark.parametrize("name", attentions("cpu"))
@pytest.mark.parametrize("form", [torch.tensor, list], ids=["tensors", "lists"])
def test_starts_that_do_not_follow_from_the_sizes_are_refused(name, form):
    attend = attentions("cpu")[name]
    torch.testing.assert_close(attend(form(SIZES), form([0, 24])), attend(SIZES, None))
    with pytest.raises(ValueError, match=r"level_start_index is \[6, 0\]; expected \[0, 24\]"):
        attend(form(SIZES), form([6, 0]))
    with pytest.raises(ValueError, match="level_start_index has shape"):
        attend(form(SIZES), form([0]))


def test_a_compiled_call_checks_the_starts_of_each_run():
    attend = attentions("cpu")["MSDeformAttnFunction"]
    compiled, sizes = torch.compile(attend, fullgraph=True, backend="eager"), torch.tensor(SIZES)
    torch.testing.assert_close(compiled(sizes, torch.tensor([0, 24])), attend(SIZES, None))
    with pytest.raises(ValueError, match="sizes"):
        compiled(sizes, torch.tensor([6, 0]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", attentions("cpu"))
@pytest.mark.parametrize("are_listed", [False, True])
def test_wrong_starts_on_a_gpu_give_nan_with_no_wait(name, are_listed):
    attend, starts = attentions("cuda")[name], torch.tensor([0, 24]).cuda()
    sizes = SIZES if are_listed else torch.tensor(SIZES).cuda()
    expected = attend(sizes, None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        right, _ = attend(sizes, starts), starts.add_(1)
        wrong = attend(sizes, starts)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(right, expected)
    assert all(each.isnan().all() for each in wrong)


IMAGE, OFFSET, MASK, WEIGHT, BIAS = map(torch.ones, [(1, 4, 3, 3), (1, 4, 3, 3), (1, 2, 3, 3), (2, 4, 1, 1), 2])
STEPS, TOKENS = (1, 1, 0, 0, 1, 1), torch.ones(1, 3, 3, 4)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("dcn_v2_forward", (IMAGE, WEIGHT, BIAS, OFFSET, MASK, 1, 1, *STEPS, 1), "deformable_groups is 1"),
        ("dcn_v2_forward", (IMAGE, WEIGHT, BIAS, OFFSET, MASK, 3, 3, *STEPS, 2), "expected a kernel"),
        ("deform_conv_forward", (IMAGE, WEIGHT, OFFSET, MASK.clone(), 0, 0, 1, 1, *STEPS, 2, 2, 1), "groups is 2"),
        ("_DCNv2", (IMAGE, OFFSET, MASK, WEIGHT, BIAS, 1, 0, 1, 1), "deformable_groups is 1"),
        ("ModulatedDeformConv2dFunction", (IMAGE, OFFSET, MASK, WEIGHT, BIAS, 1, 0, 1, 1, 4), "deformable_groups is 4"),
        ("DeformConv2dFunction", (IMAGE, OFFSET, WEIGHT, 1, 0, 1, 1, 1), "deformable_groups is 1"),
        ("dcnv3_forward", (TOKENS, TOKENS, TOKENS[..., :2], 1, 1, *STEPS, 2, 1, 1.0, 64), "2 groups of 1"),
        ("DCNv3Function", (TOKENS, TOKENS, TOKENS[..., :2], 1, 1, *STEPS, 2, 1, 1.0, 64), "2 groups of 1"),
        ("FlashDeformAttnFunction", (torch.ones(1, 30, 1, 2), SIZES, None, torch.ones(1, 1, 1, 24), 64, 2), "K=2"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_numbers_that_contradict_the_shapes_are_refused(name, given, message):
    with pytest.raises(ValueError, match=message):
        EXT[name](*given)
