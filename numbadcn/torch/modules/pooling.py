"""Provides deformable RoI pooling, as modules with the arguments and keys of mmcv's and DCNv2's."""

import itertools
import math

from torch import Tensor, nn

from numbadcn.core.geometry import PerAxis, frozen, per_axis, whole_number
from numbadcn.ops import roi
from numbadcn.torch.functions import deform_psroi_pool, deform_roi_pool


def _predictor(*widths: int) -> nn.Sequential:
    """Return linear layers of these widths with ReLU between them. The last starts at zero."""
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU(inplace=True))]
    return _started(nn.Sequential(*layers[:-1]))


def _started(predictor: nn.Module) -> nn.Module:
    for parameter in list(predictor.parameters())[-2:]:
        nn.init.zeros_(parameter)
    return predictor


class _Pooling(nn.Module):
    def init_weights(self) -> None:
        """Zero the last layer of any predictors. mmengine calls this after it has given all random weights."""
        for predictor in self.children():
            _started(predictor)


class DeformRoIPool(_Pooling):
    """This module pools boxes whose bins can be moved. Its arguments are those of `deform_roi_pool`.

    Its call takes images (N, C, H, W), boxes (R, 5) and any offset (R, 2, Ph, Pw), and returns (R, C, Ph, Pw).

    Examples:
        >>> nd.torch.DeformRoIPool(7)(torch.ones(1, 4, 16, 16), torch.tensor([[0.0, 2, 2, 12, 12]])).shape
        torch.Size([1, 4, 7, 7])
    """

    def __init__(
        self, output_size: PerAxis, spatial_scale: float = 1.0, sampling_ratio: int = 0, gamma: float = 0.1
    ) -> None:
        super().__init__()
        boxes = roi.aligned_boxes(output_size, spatial_scale, sampling_ratio, gamma)
        self.output_size, self.spatial_scale = boxes.bins, boxes.spatial_scale
        self.sampling_ratio, self.gamma = boxes.samples, boxes.offset_scale

    def forward(self, input: Tensor, rois: Tensor, offset: Tensor | None = None) -> Tensor:
        return self._pool(input, rois, offset)

    def _pool(self, input: Tensor, rois: Tensor, offset: Tensor | None) -> Tensor:
        return deform_roi_pool(
            input, rois, offset, self.output_size, self.spatial_scale, self.sampling_ratio, self.gamma
        )


class DeformRoIPoolPack(DeformRoIPool):
    """This module pools with no offsets, predicts them from that, and pools again. Its call takes `(input, rois)`.

    `output_channels` are the input's channels, and `deform_fc_channels` is the predictor's width. The other arguments
    are those of `deform_roi_pool`.

    Examples:
        >>> layer = nd.torch.DeformRoIPoolPack(7, output_channels=4, deform_fc_channels=32)
        >>> layer(torch.ones(1, 4, 16, 16), torch.tensor([[0.0, 2, 2, 12, 12]])).shape
        torch.Size([1, 4, 7, 7])
    """

    def __init__(
        self,
        output_size: PerAxis,
        output_channels: int,
        deform_fc_channels: int = 1024,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        gamma: float = 0.1,
    ) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio, gamma)
        self.output_channels = whole_number("output_channels", output_channels, 1)
        self.deform_fc_channels = whole_number("deform_fc_channels", deform_fc_channels, 1)
        self._add_predictors(math.prod(self.output_size), self.deform_fc_channels)

    def _add_predictors(self, bins: int, hidden: int) -> None:
        self.offset_fc = _predictor(self.output_channels * bins, hidden, hidden, 2 * bins)

    def _pool_twice(self, input: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
        first = self._pool(input, rois, None)
        offset = self.offset_fc(first.flatten(1)).reshape(-1, 2, self.output_size[0], self.output_size[1])
        return first, self._pool(input, rois, offset)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        return self._pool_twice(input, rois)[1]


class ModulatedDeformRoIPoolPack(DeformRoIPoolPack):
    """This is a `DeformRoIPoolPack` that also predicts a factor for each bin.

    It has the arguments of `DeformRoIPoolPack`. Its call takes images (N, C, H, W) and boxes (R, 5).

    Examples:
        >>> layer = nd.torch.ModulatedDeformRoIPoolPack(7, output_channels=4, deform_fc_channels=32)
        >>> layer(torch.ones(1, 4, 16, 16), torch.tensor([[0.0, 2, 2, 12, 12]])).shape
        torch.Size([1, 4, 7, 7])
    """

    def _add_predictors(self, bins: int, hidden: int) -> None:
        super()._add_predictors(bins, hidden)
        self.mask_fc = _predictor(self.output_channels * bins, hidden, bins).append(nn.Sigmoid())

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        first, second = self._pool_twice(input, rois)
        return second * self.mask_fc(first.flatten(1)).reshape(-1, 1, self.output_size[0], self.output_size[1])


class DCNv2Pooling(_Pooling):
    """This module runs `deform_psroi_pool`, which is DCNv2's position-sensitive pooling.

    Its call takes images (N, C, H, W), boxes (R, 5) and an offset (R, 2 * classes, *part_size). With `no_trans` the
    offset is ignored. The other arguments are those of `deform_psroi_pool`.

    Examples:
        >>> layer = nd.torch.DCNv2Pooling(1.0, 7, output_dim=4, no_trans=False, trans_std=0.1)
        >>> layer(torch.ones(1, 4, 16, 16), torch.tensor([[0.0, 2, 2, 12, 12]]), torch.zeros(1, 2, 7, 7)).shape
        torch.Size([1, 4, 7, 7])
    """

    def __init__(
        self,
        spatial_scale: float,
        pooled_size: PerAxis,
        output_dim: int,
        no_trans: bool,
        group_size: PerAxis = 1,
        part_size: PerAxis | None = None,
        sample_per_part: int = 4,
        trans_std: float = 0.0,
    ) -> None:
        super().__init__()
        options = spatial_scale, pooled_size, output_dim, group_size, part_size, sample_per_part, trans_std
        boxes, self.output_dim = roi.sensitive_boxes(*options)
        self.spatial_scale, self.trans_std, self.no_trans = boxes.spatial_scale, boxes.offset_scale, bool(no_trans)
        self.pooled_size, self.group_size = frozen("pooled_size", pooled_size), frozen("group_size", group_size)
        self.part_size = self.pooled_size if part_size is None else frozen("part_size", part_size)
        self.sample_per_part = boxes.samples

    def forward(self, input: Tensor, rois: Tensor, offset: Tensor | None = None) -> Tensor:
        return self._pool(input, rois, offset)

    def _pool(self, input: Tensor, rois: Tensor, offset: Tensor | None) -> Tensor:
        sizes = self.pooled_size, self.output_dim, self.group_size, self.part_size, self.sample_per_part
        return deform_psroi_pool(
            input, rois, None if self.no_trans else offset, self.spatial_scale, *sizes, self.trans_std
        )


class DCNPooling(DCNv2Pooling):
    """This module pools with no offsets, predicts them and a factor for each bin from that, and pools again.

    With `no_trans` it pools only once. `deform_fc_dim` is the predictor's width, and the other arguments are those of
    `deform_psroi_pool`. Its call takes `(input, rois)`.

    Examples:
        >>> layer = nd.torch.DCNPooling(1.0, 7, output_dim=4, no_trans=False, trans_std=0.1, deform_fc_dim=32)
        >>> layer(torch.ones(1, 4, 16, 16), torch.tensor([[0.0, 2, 2, 12, 12]])).shape
        torch.Size([1, 4, 7, 7])
    """

    def __init__(
        self,
        spatial_scale: float,
        pooled_size: PerAxis,
        output_dim: int,
        no_trans: bool,
        group_size: PerAxis = 1,
        part_size: PerAxis | None = None,
        sample_per_part: int = 4,
        trans_std: float = 0.0,
        deform_fc_dim: int = 1024,
    ) -> None:
        super().__init__(
            spatial_scale, pooled_size, output_dim, no_trans, group_size, part_size, sample_per_part, trans_std
        )
        self.deform_fc_dim = hidden = whole_number("deform_fc_dim", deform_fc_dim, 1)
        if not no_trans:
            size = per_axis("pooled_size", pooled_size, 2)
            if per_axis("part_size", self.part_size, 2) != size:
                raise ValueError(
                    f"part_size is {part_size}; expected {pooled_size}, as an offset is predicted for each bin"
                )
            self.offset_mask_fc = _predictor(output_dim * math.prod(size), hidden, hidden, 3 * math.prod(size))

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        pooled = self._pool(input, rois, None)
        if hasattr(self, "offset_mask_fc"):
            predicted = self.offset_mask_fc(pooled.flatten(1)).reshape(-1, 3, pooled.size(2), pooled.size(3))
            pooled = self._pool(input, rois, predicted[:, :2]) * predicted[:, 2:].sigmoid()
        return pooled
