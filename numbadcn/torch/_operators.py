"""Each convolution and its backward pass as a pair of PyTorch operators.

Their names and schemas are written into exported programs, so they may only gain arguments that have defaults.
"""

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import numbadcn
from numbadcn._lod import Sizes
from numbadcn._problem import Spec
from numbadcn._ragged import Ragged
from numbadcn.ops import joined
from numbadcn.ops.dispatch import build_ahead
from numbadcn.ops.gradients import gate
from numbadcn.sampling.rules import from_text
from numbadcn.torch import _composites, _foresight, _shapes
from numbadcn.torch._routing import Registered

Tensors = Sequence[Any]
Options = dict[str, Any]

SAME = -1  # stands for "same" in an operator's padding, which is flat (before, after) pairs
_FINISH = "activation", "precision", "backend", "path"
_TYPES = dict.fromkeys(("input", "weight", "offset_mask", "points", "sizes"), "Tensor")
_TYPES |= dict.fromkeys(("offset", "bias", "mask"), "Tensor?") | dict.fromkeys(_FINISH, "str?")
_TYPES |= dict.fromkeys(("kernel_size", "stride", "padding", "dilation", "output_padding"), "int[]")
_TYPES |= {
    "groups": "int",
    "channels": "int",
    "offset_groups": "int",
    "axes": "str",
    "offset_scale": "float",
    "remove_center": "bool",
    "softmax": "bool",
}
_TYPES |= dict.fromkeys(("value", "locations", "weights", "rois"), "Tensor") | {"table": "Tensor?", "method": "str"}
_TYPES |= dict.fromkeys(("spatial_scale", "gamma", "trans_std"), "float") | {"sides": "SymInt[]", "counts": "int[]?"}
_TYPES |= dict.fromkeys(("pooled_size", "output_dim", "group_size", "part_size", "sample_per_part"), "int")
_TYPES |= {"output_size": "int[]", "sampling_ratio": "int"}
_CONSTANT = "rois", "table"  # tensors that have no gradient


def without_autocast(like: torch.Tensor) -> Any:
    kind = like.device.type
    return torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else contextlib.nullcontext()


def chosen_precision(input: torch.Tensor, precision: str | None) -> str | None:
    """PyTorch's switch for matrix products applies too, as it does to torchvision's operator."""
    if precision is None and input.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return precision


@functools.lru_cache(maxsize=1024)
def _padding(*flat: int) -> tuple[Any, ...]:
    pairs = zip(flat[::2], flat[1::2], strict=True)
    return tuple(
        "same" if before == SAME else before if before == after else (before, after) for before, after in pairs
    )


_live_sizes: weakref.WeakValueDictionary[bytes, Sizes] = weakref.WeakValueDictionary()


def sizes_argument(batch: Ragged) -> torch.Tensor:
    """The operator finds the batch's own table from it, which lives on the GPU as long as the batch does."""
    if not torch.compiler.is_compiling():
        _live_sizes[batch._sizes.sides.tobytes()] = batch._sizes
    return torch.from_numpy(batch._sizes.sides)


@functools.lru_cache(maxsize=64)
def _new_sizes(sides: bytes) -> Sizes:
    return Sizes.checked(np.frombuffer(sides, np.int64).reshape(-1, 2))


def _like(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() == 1:  # a ragged batch's length may be unknown
        return tensor.new_empty(tensor.shape)
    return tensor.new_empty_strided(*Spec(tuple(tensor.shape), tensor.stride(), "").like()[:2])


class Convolution:
    """The operators take their `tensors`, then their `options`. The backward one also takes the output's gradient
    before them and, after them, which gradients to work out; it leaves the others empty.

    Those that interpolate end with a `rule`, from `rules.as_text`. The dispatcher drops it where it is the default.
    """

    replays = True  # whether the result is all the work of one GPU program, for any tensors like these
    functions: Any = numbadcn  # has the function of its name, and that of its gradients
    not_in_onnx = ""  # the reason, if it cannot be exported

    def __init__(
        self,
        name: str,
        tensors: tuple[str, ...],
        options: tuple[str, ...],
        shape: Callable[..., torch.Tensor],
        composite: Callable[..., torch.Tensor],
        optional: tuple[str, ...] = ("bias", "mask"),
    ) -> None:
        self.tensors, self._shape, self.composite, self.optional = tensors, shape, composite, optional
        self._options = *options, *(_FINISH if "weight" in tensors else ["backend"])
        self._forward, self._backward = (getattr(self.functions, each) for each in (name, f"{name}_backward"))
        given = ", ".join(f"{_TYPES[each]} {each}" for each in (*tensors, *self._options))
        self._is_transposed = "output_padding" in options
        replays, rule = self.replays, ", str? rule=None" * (tensors != _FILTERED and "rois" not in tensors)
        self._has_gradient = [each not in _CONSTANT for each in tensors]
        self._variables = list(itertools.compress(tensors, self._has_gradient))
        self._activation_at = self._options.index("activation") if "activation" in self._options else None
        self.call = Registered(
            name,
            f"({given}{rule}) -> Tensor",
            len(tensors),
            self._run,
            self._fake,
            self._save,
            self._differentiate,
            self.in_pytorch,
            self._count_flops,
            replays,
            self._build_ahead if replays else None,
        )
        self.gradients = Registered(
            f"{name}_backward",
            f"(Tensor grad_output, {given}, bool[] wanted{rule}) -> ({', '.join(['Tensor'] * len(tensors))})",
            1 + len(tensors),
            self._run_backward,
            self._fake_backward,
            self._save_backward,
            self._differentiate_again,
            self._gradients_in_pytorch,
            self._count_backward_flops,
            replays,
        )

    def keywords(self, arguments: Sequence[Any]) -> Options:
        """An operator's arguments as those of numbadcn's function."""
        keywords = dict(zip((*self.tensors, *self._options, "rule"), arguments, strict=False))
        keywords |= from_text(keywords.pop("rule", None))
        if "padding" in keywords:
            keywords["padding"] = _padding(*keywords["padding"])
        if "precision" in keywords:
            keywords["precision"] = chosen_precision(arguments[0], keywords["precision"])
        return keywords

    def _wanted_apart(self, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], Sequence[bool]]:
        """The backward operator's arguments, after the gradient, as the forward one's and `wanted`."""
        at = len(self.tensors) + len(self._options)
        return (*arguments[:at], *arguments[at + 1 :]), arguments[at]

    def _run(self, *arguments: Any) -> torch.Tensor:
        return self._forward(**self.keywords(arguments))

    def _build_ahead(self, *arguments: Any) -> None:
        """Start on the kernels that a training step will need after those of this call."""
        keywords, deterministic = self.keywords(arguments), torch.are_deterministic_algorithms_enabled()
        only = [name for name in self._variables if keywords[name] is not None and keywords[name].requires_grad]
        rest = {name: each for name, each in keywords.items() if name != "activation"}
        build_ahead(self._backward, self._shape(**keywords), **rest, only=only, deterministic=deterministic)
        if self in (DEFORM_CONV2D, JOINED_CONV) and len(keywords["stride"]) == 2:
            _foresight.build_likely_calls(keywords)

    def _check(self, keywords: Options) -> None:
        given = {name: keywords[name] for name in self.tensors if keywords[name] is not None}
        outlines = {name: np.broadcast_to(np.float32(0), each.shape) for name, each in given.items()}
        numbadcn.explain(self._forward, **keywords | outlines | {"backend": "cpu"})

    def in_pytorch(self, *arguments: Any) -> torch.Tensor:
        """The result by way of the composite, after the usual checks."""
        keywords = self.keywords(arguments)
        self._check(keywords)
        with without_autocast(arguments[0]):
            return _composites.activated(self.composite(**keywords), keywords.get("activation"))

    def _count_flops(self, *arguments: Any, out_val: torch.Tensor) -> int:
        return 2 * _shapes.multiply_adds(out_val, self._is_transposed, **self.keywords(arguments))

    def _count_backward_flops(self, grad: torch.Tensor, *arguments: Any, out_val: Any) -> int:
        """As much again for the samples' gradient, and again for that of what weighs them."""
        given, wanted = self._wanted_apart(arguments)
        names = set(itertools.compress(self.tensors, wanted)) - {"bias"}
        weights = {"weight"} if "weight" in self.tensors else {"mask", "weights", "offset_mask"}
        return self._count_flops(*given, out_val=grad) * (bool(names - weights) + bool(names & weights))

    def _fake(self, *arguments: Any) -> torch.Tensor:
        return self._shape(**self.keywords(arguments))

    def _save(self, ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
        # The dispatcher hands over lists, and a replay is found by tuples.
        options = [tuple(each) if type(each) is list else each for each in inputs[len(self.tensors) :]]
        ctx.activation, ctx.options = None, options
        if self._activation_at is not None:
            ctx.activation, options[self._activation_at] = options[self._activation_at], None
        ctx.save_for_backward(*inputs[: len(self.tensors)], output if ctx.activation else None)

    def _differentiate(self, ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        *tensors, output = ctx.saved_tensors
        wanted = tuple(map(operator.and_, ctx.needs_input_grad, self._has_gradient))
        grad = gate(ctx.activation, torch, grad, output) if ctx.activation else grad
        count = len(self._options)
        found = self.gradients(grad, *tensors, *ctx.options[:count], wanted, *ctx.options[count:])
        grads = [each if needed else None for each, needed in zip(found, wanted, strict=True)]
        return *grads, *[None] * len(ctx.options)

    def _gradients(self, grad: torch.Tensor, keywords: Options) -> numbadcn.Gradients:
        return self._backward(grad, **keywords)

    def _run_backward(self, grad: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, ...]:
        given, wanted = self._wanted_apart(arguments)
        only = list(itertools.compress(self.tensors, wanted))
        choices = {"only": only, "deterministic": torch.are_deterministic_algorithms_enabled()}
        found = self._gradients(grad, self.keywords(given) | choices)
        return tuple([getattr(found, name) if name in only else grad.new_empty(0) for name in self.tensors])

    def _like(self, tensor: torch.Tensor) -> torch.Tensor:
        return _like(tensor)

    def _fake_backward(self, grad: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, ...]:
        pairs = zip(*self._wanted_apart(arguments), strict=False)
        return tuple(self._like(tensor) if wanted else grad.new_empty(0) for tensor, wanted in pairs)

    def _save_backward(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*inputs[: 1 + len(self.tensors)])
        ctx.options, ctx.wanted = inputs[1 + len(self.tensors) :], self._wanted_apart(inputs[1:])[1]

    def _gradients_in_pytorch(self, grad: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, ...]:
        given, wanted = self._wanted_apart(arguments)
        keywords = self.keywords(given)
        variables = {name: keywords[name] for name in itertools.compress(self.tensors, wanted)}
        with without_autocast(grad):
            (found,) = torch.func.vjp(lambda variables: self.composite(**keywords | variables), variables)[1](grad)
        return tuple([found.get(name, grad.new_empty(0)) for name in self.tensors])

    def _differentiate_again(self, ctx: Any, *grads: torch.Tensor) -> tuple[Any, ...]:
        """Second and higher derivatives are those of the composite."""
        grad, *tensors = ctx.saved_tensors
        saved = dict(zip(self.tensors, tensors, strict=True))

        def gradients(grad: torch.Tensor, variables: Options) -> list[torch.Tensor]:
            found = self._gradients_in_pytorch(grad, *(saved | variables).values(), *ctx.options)
            return list(itertools.compress(found, ctx.wanted))

        variables = {name: saved[name] for name in self._variables if saved[name] is not None}
        by_grad, by_tensor = torch.func.vjp(gradients, grad, variables)[1](list(itertools.compress(grads, ctx.wanted)))
        return by_grad, *map(by_tensor.get, self.tensors), *[None] * len(ctx.options)


class RaggedConvolution(Convolution):
    """Its input is a batch's data, and its options start with the items' (h, w) on the host, and their channels."""

    replays = False
    not_in_onnx = "batch is a Ragged; expected only tensors in a model for ONNX, which has no ragged convolution"

    def _check(self, keywords: Options) -> None:
        """Its function has done that."""

    def _on_a_batch(self, keywords: Options) -> Options:
        sides = keywords.pop("sizes").numpy().tobytes()
        sizes = _live_sizes.get(sides) or _new_sizes(sides)
        out_sizes = sizes.after(tuple(keywords["stride"]))
        for name, channels in zip(("offset", "mask"), _composites.ragged_moves(**keywords), strict=True):
            keywords[name] = None if keywords[name] is None else Ragged(keywords[name], out_sizes, channels)
        del keywords["offset_groups"]
        return {"batch": Ragged(keywords.pop("input"), sizes, keywords.pop("channels")), **keywords}

    def _run(self, *arguments: Any) -> torch.Tensor:
        return self._forward(**self._on_a_batch(self.keywords(arguments))).data

    def _gradients(self, grad: torch.Tensor, keywords: Options) -> numbadcn.Gradients:
        keywords = self._on_a_batch(keywords)
        sizes = keywords["batch"]._sizes.after(tuple(keywords["stride"]))
        found = vars(self._backward(Ragged(grad, sizes, len(keywords["weight"])), **keywords))
        return numbadcn.Gradients(
            **{name: each.data if isinstance(each, Ragged) else each for name, each in found.items()}
        )


class PointConvolution(Convolution):
    def _run(self, *arguments: Any) -> torch.Tensor:
        """Autograd would not let a view be changed in place."""
        result = super()._run(*arguments)
        return result if result._base is None else result.detach()

    def _gradients(self, grad: torch.Tensor, keywords: Options) -> numbadcn.Gradients:
        """One that was reshaped or summed may not have the layout that a compiler has been told of."""
        found = {name: each for name, each in vars(self._backward(grad, **keywords)).items() if each is not None}
        for name, gradient in found.items():
            if gradient.stride() != Spec(tuple(gradient.shape), keywords[name].stride(), "").like().strides:
                found[name] = _like(keywords[name]).copy_(gradient)
        return numbadcn.Gradients(**found)


class Attention(Convolution):
    """The levels' sizes are a `table`, or else all their `sides` in order."""

    def keywords(self, arguments: Sequence[Any]) -> Options:
        keywords = super().keywords(arguments)
        table, sides, keywords["points"] = keywords.pop("table"), keywords.pop("sides"), keywords.pop("counts")
        return keywords | {"sizes": list(zip(sides[::2], sides[1::2], strict=True)) if table is None else table}

    def _check(self, keywords: Options) -> None:
        """Its function has done that."""

    def _like(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty(tensor.shape)


class JoinedConvolution(Convolution):
    """`DCN` takes it only while nothing is watching, so no stored program has it."""

    functions = joined


class TransposedConvolution(Convolution):
    replays = False

    def _run(self, *arguments: Any) -> torch.Tensor:
        return self._forward(**self.keywords(arguments), deterministic=torch.are_deterministic_algorithms_enabled())


_FILTERED, _STEPS = ("input", "weight", "bias"), ("stride", "padding", "dilation")
_MOVED, _DCNV3_OPTIONS = (
    ("input", "offset", "weight", "bias", "mask"),
    ("kernel_size", *_STEPS, "groups", "offset_scale", "remove_center", "softmax"),
)
DEFORM_CONV2D = Convolution("deform_conv2d", _MOVED, _STEPS, _shapes.deformed, _composites.deformed)
DEFORM_CONV3D = Convolution("deform_conv3d", _MOVED, (*_STEPS, "axes"), _shapes.deformed, _composites.deformed)
JOINED_CONV = JoinedConvolution("joined_conv", _MOVED[:4], (*_STEPS, "axes"), _shapes.deformed, _composites.joined)
DCNV3 = Convolution("dcnv3", ("input", "offset", "mask"), _DCNV3_OPTIONS, _shapes.dcnv3, _composites.dcnv3, ())
DCNV4 = Convolution("dcnv4", ("input", "offset_mask"), _DCNV3_OPTIONS, _shapes.dcnv3, _composites.dcnv4)
DEFORM_IM2COL = Convolution(
    "deform_im2col", ("input", "offset", "mask"), ("kernel_size", *_STEPS), _shapes.columns, _composites.columns
)
SAMPLE, SAMPLE_CONV = (
    PointConvolution(name, ("input", "points", *filters, "mask"), (), _shapes.sampled, _composites.sampled)
    for name, filters in (("sample", ()), ("sample_conv", ("weight", "bias")))
)
CONV2D, CONV3D = (
    Convolution(name, _FILTERED, (*_STEPS, "groups"), _shapes.plain, _composites.plain) for name in ("conv2d", "conv3d")
)
CONV_TRANSPOSE3D = Convolution(
    "conv_transpose3d", _FILTERED, (*_STEPS, "groups", "output_padding"), _shapes.transposed, _composites.transposed
)
DEFORM_CONV_TRANSPOSE2D, DEFORM_CONV_TRANSPOSE3D = (
    TransposedConvolution(
        name, _MOVED, (*_STEPS, "groups", "output_padding", *axes), _shapes.transposed, _composites.scattered
    )
    for name, axes in (("deform_conv_transpose2d", ()), ("deform_conv_transpose3d", ("axes",)))
)
DEFORM_ATTENTION = Attention(
    "deform_attention",
    ("value", "locations", "weights", "table"),
    ("sides", "counts", "softmax", "method"),
    _shapes.attended,
    _composites.attended,
    ("table",),
)
_BOXED, _SENSITIVE = (
    ("input", "rois", "offset"),
    ("spatial_scale", "pooled_size", "output_dim", "group_size", "part_size", "sample_per_part", "trans_std"),
)
DEFORM_ROI_POOL = Convolution(
    "deform_roi_pool",
    _BOXED,
    ("output_size", "spatial_scale", "sampling_ratio", "gamma"),
    _shapes.pooled,
    _composites.aligned_pool,
    ("offset",),
)
DEFORM_PSROI_POOL = Convolution(
    "deform_psroi_pool", _BOXED, _SENSITIVE, _shapes.pooled, _composites.sensitive_pool, ("offset",)
)
VAR_CONV2D = RaggedConvolution(
    "var_conv2d",
    _MOVED,
    ("sizes", "channels", "offset_groups", "stride", "dilation"),
    _shapes.ragged,
    _composites.ragged,
    ("bias", "mask", "offset"),
)
