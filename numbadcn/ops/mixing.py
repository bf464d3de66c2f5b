"""Declares DCNv3 and DCNv4, in which each group of channels sums its own moved samples, with no weights."""

import math

from numbadcn.core.arrays import Array, ArrayT
from numbadcn.core.geometry import Padding, PerAxis, make_window, round_up, whole_number
from numbadcn.core.specs import Spec
from numbadcn.ops.checks import check_pixels, checked_scale, flag
from numbadcn.ops.declaration import declared, run
from numbadcn.ops.gradients import backward_of
from numbadcn.problems import Forward, Operands, Operation
from numbadcn.sampling.rules import Borders, Interpolations, checked_rule
from numbadcn.sampling.taps import Taps


def count_taps(kernel: tuple[int, ...], remove_center: bool) -> int:
    if remove_center and (math.prod(kernel) % 2 == 0 or max(kernel) == 1):
        raise ValueError(f"remove_center is set for kernel {kernel}; expected odd sides, and other taps to remain")
    return math.prod(kernel) - remove_center


def check(
    given: Operands[Spec],
    kernel_size: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    offset_scale: float,
    remove_center: bool,
    softmax: bool,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
) -> Forward:
    """Check a call of DCNv3 or, if there is no mask, of DCNv4, whose one array is packed."""
    image, packed, groups = given.input, not given.mask, whole_number("groups", groups, least=1)
    scale, remove_center = checked_scale(offset_scale), flag("remove_center", remove_center)
    if len(image.shape) != 4 or not image.shape[3] or image.shape[3] % groups:
        raise ValueError(f"input has shape {image.shape}; expected (N, H, W, C), with C a multiple of {groups} groups")
    window = make_window(image.shape[1:3], kernel_size, stride, padding, dilation)
    rule = checked_rule(interpolation, border, 2)
    taps = Taps(rule, image.shape[0], window, moved=(2, 1), groups=groups, order=(0, 2, 1), scale=scale, packed=packed)
    taps = taps._replace(skips_centre=remove_center, mask_activation="softmax" if flag("softmax", softmax) else None)
    check_pixels(taps)
    count, pixels = count_taps(window.kernel, remove_center), (image.shape[0], *window.out_size)
    moves = [("offset_mask", 3, given.offset)] if packed else [("offset", 2, given.offset), ("mask", 1, given.mask)]
    for name, each, spec in moves:
        least, most = each * groups * count, round_up(each * groups * count, 8 if packed else 1)
        if spec.shape not in ((*pixels, least), (*pixels, most)):
            rounding = ", rounded up to a multiple of 8" if most > least else ""
            raise ValueError(
                f"{name} has shape {spec.shape}; expected {(*pixels, most)}: the input's batch, the output's size, "
                f"and {each} for each of {count} taps in {groups} groups{rounding}"
            )
    channels = image.shape[3]
    return Forward(Operation(taps, channels, sums_taps=True), Spec.dense((*pixels, channels), image.dtype))


@declared(check, rank=4)
def dcnv3(
    input: ArrayT,
    offset: Array,
    mask: Array,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    *,
    softmax: bool = False,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
    parameter: Array | float | None = None,
) -> ArrayT:
    """Apply InternImage's operator. Each channel of the result is the sum of its group's P samples, times their mask.

    There are no weights. As in InternImage, shapes are channels-last, the taps run down the kernel's columns, and an
    offset has dx before dy. The arguments that are not listed here are those of `deform_conv2d`.

    Args:
        input: The images, (N, H, W, C).
        offset: (N, Ho, Wo, groups * P * 2). For each group and each tap, it has dx and dy.
        mask: A factor for each sample, (N, Ho, Wo, groups * P).
        kernel_size: An int, or one for each axis.
        groups: The number of groups, which must divide C.
        offset_scale: A factor for the offsets, which also stretches the taps' grid about its centre.
        remove_center: Whether to leave out the middle tap of a kernel with odd sides. P is then one less.
        softmax: Whether the mask holds logits. The kernel then takes a softmax over each group's taps.
        interpolation: One rule, or one for each of (y, x). So is `border`.
        parameter: The interpolation's, if it has one. It broadcasts to (N, groups, P, Ho, Wo, 2), as (y, x).

    Returns:
        The result, (N, Ho, Wo, C), which is contiguous.

    Examples:
        >>> image, offset, logits = np.ones((1, 8, 8, 32)), np.zeros((1, 8, 8, 4 * 18)), np.zeros((1, 8, 8, 4 * 9))
        >>> nd.dcnv3(image, offset, logits, 3, padding=1, groups=4, softmax=True).shape
        (1, 8, 8, 32)
    """
    return run(dcnv3, locals())


dcnv3_backward = backward_of(dcnv3)


@declared(check, {"offset_mask": "offset"}, rank=4)
def dcnv4(
    input: ArrayT,
    offset_mask: Array,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    *,
    softmax: bool = False,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
    parameter: Array | float | None = None,
) -> ArrayT:
    """Do what `dcnv3` does, with the offsets and the mask packed into one array as DCNv4 has them.

    The other arguments are those of `dcnv3`.

    Args:
        offset_mask: (N, Ho, Wo, L). For each group it has 2 * P offsets, and then P mask values. L is 3 * groups * P,
            or that rounded up to a multiple of 8, in which case the rest is ignored.

    Examples:
        >>> nd.dcnv4(np.ones((1, 8, 8, 32)), np.zeros((1, 8, 8, 112)), 3, padding=1, groups=4).shape
        (1, 8, 8, 32)
    """
    return run(dcnv4, locals())


dcnv4_backward = backward_of(dcnv4)
