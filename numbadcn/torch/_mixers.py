"""DCNv3 and DCNv4 as token mixers on (N, H, W, C). Their parts have the names that InternImage and DCNv4 give them."""

from torch import Tensor, nn

from numbadcn._geometry import PerAxis, per_axis, round_up, whole_number
from numbadcn.ops.checks import flag
from numbadcn.ops.dcn import checked_scale, count_taps
from numbadcn.sampling.rules import Borders, Interpolations
from numbadcn.torch import _functions
from numbadcn.torch._dcn import check_offset_groups
from numbadcn.torch._modules import Interpolating


class _Mixer(Interpolating):
    def __init__(
        self,
        channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 1,
        dilation: PerAxis = 1,
        groups: int = 4,
        offset_scale: float = 1.0,
        remove_center: bool = False,
    ) -> None:
        super().__init__()
        check_offset_groups("groups", groups, whole_number("channels", channels, least=1))
        self.channels, self.groups, self.offset_scale = channels, groups, checked_scale(offset_scale)
        self.kernel_size, self.stride = per_axis("kernel_size", kernel_size, 2), per_axis("stride", stride, 2)
        self.padding, self.dilation = per_axis("padding", padding, 2, least=0), per_axis("dilation", dilation, 2)
        self.remove_center = flag("remove_center", remove_center)
        self._samples = groups * count_taps(self.kernel_size, self.remove_center)

    def _options(self) -> tuple:
        return (
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            self.offset_scale,
            self.remove_center,
        )

    def _depthwise(self, side: int | None) -> nn.Conv2d | None:
        """What the offsets are predicted from. Where the operator changes the size, this must too."""
        reaches = zip(self.kernel_size, self.stride, self.padding, self.dilation, strict=True)
        if any(step > 1 or 2 * pad != gap * (kernel - 1) for kernel, step, pad, gap in reaches):
            return nn.Conv2d(self.channels, self.channels, *self._options()[:4], groups=self.channels)
        return nn.Conv2d(self.channels, self.channels, side, padding="same", groups=self.channels) if side else None

    def _linear(self, outputs: int = 0) -> nn.Linear:
        """A projection, or with `outputs` a predictor, which starts at zero."""
        linear = nn.Linear(self.channels, outputs or self.channels)
        (nn.init.zeros_ if outputs else nn.init.xavier_uniform_)(linear.weight)
        nn.init.zeros_(linear.bias)
        return linear


class DCNv3(_Mixer):
    """Projects, mixes with `dcnv3` under a softmax, and projects again."""

    def __init__(
        self,
        channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 1,
        dilation: PerAxis = 1,
        groups: int = 4,
        offset_scale: float = 1.0,
        remove_center: bool = False,
        *,
        dw_kernel_size: int | None = None,
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
    ) -> None:
        super().__init__(channels, kernel_size, stride, padding, dilation, groups, offset_scale, remove_center)
        self._take_rule(interpolation, border, 2)
        norm = nn.Sequential(nn.Identity(), nn.LayerNorm(channels, eps=1e-6))
        self.dw_conv = nn.ModuleList([self._depthwise(dw_kernel_size or max(self.kernel_size)), norm, nn.GELU()])
        self.offset, self.mask = self._linear(2 * self._samples), self._linear(self._samples)
        self.input_proj, self.output_proj = self._linear(), self._linear()

    def forward(self, input: Tensor) -> Tensor:
        depthwise, norm, activation = self.dw_conv
        context = activation(norm(depthwise(input.movedim(3, 1)).movedim(1, 3)))
        moves = self.offset(context), self.mask(context)
        return self.output_proj(
            _functions.dcnv3(self.input_proj(input), *moves, *self._options(), softmax=True, **self._rule())
        )


class DCNv4(_Mixer):
    """Projects, mixes with `dcnv4`, and projects again. Its mask starts at zero, as DCNv4's does."""

    def __init__(
        self,
        channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 1,
        dilation: PerAxis = 1,
        groups: int = 4,
        offset_scale: float = 1.0,
        remove_center: bool = False,
        *,
        dw_kernel_size: int | None = None,
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
    ) -> None:
        super().__init__(channels, kernel_size, stride, padding, dilation, groups, offset_scale, remove_center)
        self._take_rule(interpolation, border, 2)
        self.offset_mask_dw, self.offset_mask = (
            self._depthwise(dw_kernel_size),
            self._linear(round_up(3 * self._samples, 8)),
        )
        self.value_proj, self.output_proj = self._linear(), self._linear()

    def forward(self, input: Tensor) -> Tensor:
        context = input if self.offset_mask_dw is None else self.offset_mask_dw(input.movedim(3, 1)).movedim(1, 3)
        return self.output_proj(
            _functions.dcnv4(self.value_proj(input), self.offset_mask(context), *self._options(), **self._rule())
        )
