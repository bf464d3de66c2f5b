"""Provides Deformable DETR's attention module."""

import math

import torch
from torch import Tensor, nn

from numbadcn.core.geometry import whole_number
from numbadcn.sampling.rules import Borders, Interpolations
from numbadcn.torch.binding.twins import ArgumentError
from numbadcn.torch.functions import deform_attention
from numbadcn.torch.modules.interpolating import Interpolating, Parameter
from numbadcn.torch.modules.starts import sizes_with_starts

torch.fx.wrap("sizes_with_starts")


@torch.fx.wrap
def _split(tokens: Tensor, sides: list[int]) -> Tensor:
    """Unflatten the last axis. The ONNX exporter that traces would give `unflatten` the example's sizes."""
    return tokens.reshape(list(tokens.shape[:-1]) + sides)


@torch.fx.wrap
def _without_padding(value: Tensor, padding: Tensor | None) -> Tensor:
    return value if padding is None else value.masked_fill(padding.unsqueeze(-1), 0)


@torch.fx.wrap
def _locations(offsets: Tensor, references: Tensor, sizes: Tensor | list[tuple[int, int]]) -> Tensor:
    if references.dim() != offsets.dim() - 2 or references.size(-1) not in (2, 4):
        raise ArgumentError(
            f"reference_points has shape {list(references.shape)}; expected (N, Q, L, 2), or 4 for boxes"
        )
    references = references.to(torch.promote_types(offsets.dtype, torch.float32)).unsqueeze(-2).unsqueeze(-4)
    if references.size(-1) == 4:
        return torch.addcmul(references[..., :2], offsets, references[..., 2:] * (0.5 / offsets.size(-2)))
    if isinstance(sizes, Tensor):
        sides = sizes.flip(-1).to(references.device, references.dtype)
    else:  # filled, as a copy from the host could not be captured in a graph
        sides = torch.stack(
            [torch.stack([references.new_full((), size[1]), references.new_full((), size[0])]) for size in sizes]
        )
    if list(sides.shape) != [offsets.size(-3), 2]:
        raise ArgumentError(f"input_spatial_shapes has shape {list(sides.shape)}; expected ({offsets.size(-3)}, 2)")
    return references + offsets / sides.unsqueeze(1)


class MSDeformAttn(Interpolating):
    """This is Deformable DETR's attention layer, with its arguments, call, keys and initial values.

    Its call takes queries (N, Q, d_model), reference points (N, Q, L, 2 or 4), the pixels of all L levels
    (N, V, d_model) and each level's (H, W). `forward` describes them. Locations are worked out in float32 or better,
    whatever the layer's type.

    Args:
        d_model: The channels of the queries, the pixels and the result.
        n_levels: The levels of the pyramid.
        n_heads: The heads, which must divide `d_model`.
        n_points: The points that a head samples in each level.
        interpolation: As in `deform_attention`, as are `border` and `parameter`.
        device: Where the weights are made.
        dtype: Their type.

    Examples:
        >>> layer, sizes = nd.torch.MSDeformAttn(d_model=32, n_levels=2, n_heads=4), [(8, 8), (4, 4)]
        >>> queries, references, pixels = torch.ones(1, 5, 32), torch.rand(1, 5, 2, 2), torch.ones(1, 80, 32)
        >>> layer(queries, references, pixels, sizes).shape
        torch.Size([1, 5, 32])
    """

    def __init__(
        self,
        d_model: int = 256,
        n_levels: int = 4,
        n_heads: int = 8,
        n_points: int = 4,
        *,
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
        parameter: Parameter = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.d_model, self.n_levels = whole_number("d_model", d_model, 1), whole_number("n_levels", n_levels, 1)
        self.n_heads, self.n_points = whole_number("n_heads", n_heads, 1), whole_number("n_points", n_points, 1)
        if d_model % n_heads:
            raise ValueError(f"d_model must be divisible by n_heads; they are {d_model} and {n_heads}")
        self.im2col_step = 64  # unused, but other code sets and reads it
        samples, place = n_heads * n_levels * n_points, {"device": device, "dtype": dtype}
        self.sampling_offsets, self.attention_weights, self.value_proj, self.output_proj = (
            nn.Linear(d_model, outputs, **place) for outputs in (2 * samples, samples, d_model, d_model)
        )
        self.reset_parameters()
        self._take_rule(interpolation, border, parameter)
        self._record()

    def reset_parameters(self) -> None:
        """Start each head's points in a line from the reference point, a pixel apart, in a direction of its own."""
        for child in self.children():  # and so not the rule's parameter
            for parameter in child.parameters():
                nn.init.zeros_(parameter)
        for projection in (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(projection.weight)
        angles = torch.arange(self.n_heads, dtype=torch.float32) * (2 * math.pi / self.n_heads)
        directions = torch.stack([angles.cos(), angles.sin()], 1)
        steps = directions / directions.abs().amax(1, keepdim=True)
        with torch.no_grad():
            offsets = self.sampling_offsets.bias.view(self.n_heads, self.n_levels, self.n_points, 2)
            offsets.copy_(steps[:, None, None] * torch.arange(1, self.n_points + 1)[:, None])

    _reset_parameters = init_weights = reset_parameters  # the names by which Deformable DETR and mmengine call it

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Tensor | list[tuple[int, int]],
        input_level_start_index: Tensor | None = None,
        input_padding_mask: Tensor | None = None,
        parameter: Tensor | None = None,
    ) -> Tensor:
        """Return the result (N, Q, d_model) for a `query` of that shape, from the levels' pixels (N, V, d_model).

        Args:
            reference_points: (N, Q, L, 2) as (x, y), or boxes (N, Q, L, 4) as (cx, cy, w, h), all from 0 to 1.
            input_spatial_shapes: Each level's (H, W).
            input_level_start_index: Where each level starts in `input_flatten`. It must follow from the shapes.
            input_padding_mask: (N, V), true where a pixel is padding.
            parameter: The rule's, in place of the module's own. It broadcasts to (N, Q, heads, L, P, 2).
        """
        value = _without_padding(self.value_proj(input_flatten), input_padding_mask)
        interpolation, border = self._rule()
        offsets = _split(self.sampling_offsets(query), [self.n_heads, self.n_levels, self.n_points, 2])
        logits = _split(self.attention_weights(query), [self.n_heads, self.n_levels, self.n_points])
        heads = _split(value, [self.n_heads, self.d_model // self.n_heads])
        locations = _locations(offsets, reference_points, input_spatial_shapes)
        sizes = sizes_with_starts(input_spatial_shapes, input_level_start_index)
        return self.output_proj(
            deform_attention(
                heads,
                sizes,
                locations,
                logits,
                softmax=True,
                interpolation=interpolation,
                border=border,
                parameter=self._parameter(parameter),
            )
        )
