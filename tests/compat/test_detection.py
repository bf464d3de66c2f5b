"""The operators that detectors need beside the deformable ones, against torchvision, mmcv's own Python, or a loop."""

import math

import pytest

torch = pytest.importorskip("torch")
vision, _ = pytest.importorskip("torchvision.ops"), pytest.importorskip("numbadcn.torch")

from numbadcn.compat._stand_ins import STAND_INS  # noqa: E402
from tests.torch.test_tensors import everywhere  # noqa: E402

MMCV, MASKRCNN = STAND_INS["mmcv._ext"], STAND_INS["maskrcnn_benchmark._C"]
assert_close = torch.testing.assert_close
BOXES, SCORES = torch.tensor([[0.0, 0, 4, 4], [0, 2, 4, 6], [9, 9, 11, 11]]), torch.tensor([0.8, 0.9, 0.3])


@everywhere
def test_suppression_counts_end_pixels_only_if_asked(device):
    """The first two boxes overlap by a third, or by 3/7 with their end pixels."""
    boxes, scores = BOXES.to(device), SCORES.to(device)
    assert MMCV["nms"](boxes.half(), scores.half(), iou_threshold=0.4, offset=0).tolist() == [1, 0, 2]
    assert MMCV["nms"](boxes, scores, iou_threshold=0.4, offset=1).tolist() == [1, 2]
    assert MASKRCNN["nms"](boxes, scores, 0.5).tolist() == [0, 1, 2]
    for labels, kept in (([1, 1, 1], [1, 2]), ([1, 2, 1], [0, 1, 2])):
        assert MASKRCNN["ml_nms"](boxes, scores, boxes.new_tensor(labels), 0.4).tolist() == kept
    assert MMCV["nms_match"](torch.cat([boxes, scores[:, None]], 1), 0.3) == [[1, 0], [2]]


@pytest.mark.parametrize(("method", "score"), [(0, None), (1, 0.8 * 2 / 3), (2, 0.8 * math.exp(-2 / 9))])
def test_soft_suppression_lowers_scores(method, score):
    dets = torch.empty(3, 5)
    kept = MMCV["softnms"](BOXES, SCORES, dets, iou_threshold=0.3, sigma=0.5, min_score=0.01, method=method, offset=0)
    assert kept.tolist() == ([1, 0, 2] if score else [1, 2])
    assert_close(dets[: len(kept), :4], BOXES[kept])
    assert_close(dets[: len(kept), 4], torch.tensor([0.9, score, 0.3] if score else [0.9, 0.3]))


@everywhere
@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align(device, aligned):
    input, rois = torch.randn(2, 3, 6, 7, device=device), torch.tensor([[1, 0.7, 2, 9, 10.5]], device=device)
    expected = vision.roi_align(leaf := input.clone().requires_grad_(), rois, (2, 3), 0.5, 0, aligned)
    expected.backward(grad := torch.randn_like(expected))
    numbers = {"aligned_height": 2, "aligned_width": 3, "spatial_scale": 0.5, "sampling_ratio": 0, "aligned": aligned}
    output, found, unused = torch.zeros_like(expected), torch.zeros_like(input), [input.new_zeros(0)] * 2
    MMCV["roi_align_forward"](input, rois, output, *unused, pool_mode=1, **numbers)
    MMCV["roi_align_backward"](grad, rois, *unused, found, pool_mode=1, **numbers)
    assert_close([output, found], [expected, leaf.grad])
    if not aligned:
        assert_close(MASKRCNN["roi_align_forward"](input, rois, 0.5, 2, 3, 0), expected)
        assert_close(MASKRCNN["roi_align_backward"](grad, rois, 0.5, 2, 3, *input.shape, 0), leaf.grad)
    with pytest.raises(NotImplementedError, match="pool_mode='max'"):
        MMCV["roi_align_forward"](input, rois, output, *unused, pool_mode=0, **numbers)


@everywhere
def test_the_focal_loss(device):
    input, target = torch.randn(3, 2, device=device, requires_grad=True), torch.tensor([1, 2, 0], device=device)
    chance, is_target = input.sigmoid(), torch.tensor([[False, True], [False, False], [True, False]], device=device)
    expected = torch.where(is_target, -0.25 * (1 - chance) ** 2 * chance.log(), -0.75 * chance**2 * (1 - chance).log())
    (slopes,) = torch.autograd.grad(expected.sum(), input)
    for weight, factors in (([], [1, 1, 1]), ([2, 3], [3, 1, 2])):
        found, given = torch.zeros(2, 3, 2, device=device), (input, target, input.new_tensor(weight))
        MMCV["sigmoid_focal_loss_forward"](*given, found[0], gamma=2, alpha=0.25)
        MMCV["sigmoid_focal_loss_backward"](*given, found[1], gamma=2, alpha=0.25)
        assert_close(found, torch.stack([expected, slopes]) * input.new_tensor(factors)[:, None])

    labels, kept = torch.tensor([2, 0, -1], device=device), input.new_tensor([[1], [1], [0]])
    assert_close(MASKRCNN["sigmoid_focalloss_forward"](input, labels, 2, 2, 0.25), expected * kept)
    grad = torch.randn_like(input)
    assert_close(MASKRCNN["sigmoid_focalloss_backward"](input, labels, grad, 2, 2, 0.25), slopes * kept * grad)


@everywhere
def test_the_masked_convolution(device):
    image, weight = torch.randn(1, 2, 4, 5, device=device).double(), torch.randn(3, 2, 3, 3, device=device).double()
    rows, columns = (mask := torch.arange(20, device=device).view(4, 5) % 3 == 0).nonzero().T
    matrix, output = image.new_zeros(18, len(rows)), image.new_zeros(1, 3, 4, 5)
    MMCV["masked_im2col_forward"](image, rows, columns, matrix, kernel_h=3, kernel_w=3, pad_h=1, pad_w=1)
    MMCV["masked_col2im_forward"](weight.flatten(1) @ matrix, rows, columns, output, height=4, width=5, channels=3)
    assert_close(output, torch.conv2d(image, weight, padding=1) * mask)
