"""Declares a deformable layer with its predictor, the plain convolution that gives its offsets and any mask.

Each pass is one program, which costs the host far less than two layers do. Only the GPU and its emulator run this.
"""

from numbadcn.core.arrays import Array, ArrayT
from numbadcn.core.geometry import Padding, PerAxis
from numbadcn.core.specs import Spec
from numbadcn.ops.declaration import Option, declared, run
from numbadcn.ops.deform import check_convolution
from numbadcn.ops.grid import check_plain
from numbadcn.ops.views import Viewed
from numbadcn.problems import Forward, Operands, Predicted
from numbadcn.sampling.rules import Borders, Interpolations


def _check(given: Operands[Spec], modulated: bool, predictor_precision: str | None, **options: Option) -> Viewed:
    """Check both convolutions. The predictor's result has the offsets' channels, and then the mask's logits."""
    sides, steps = len(given.weight.shape) - 2, (options["stride"], options["padding"], options["dilation"])
    filters = Operands(given.input, weight=given.predictor_weight, bias=given.predictor_bias)
    predictor = check_plain(filters, *steps, precision=predictor_precision, sides=sides)
    (items, channels, *size), axes = predictor.output.shape, len(options["axes"])
    samples = channels // (axes + 1) * modulated
    offset, mask = (Spec.dense((items, count, *size), given.input.dtype) for count in (channels - samples, samples))
    operation, output = check_convolution(
        given._replace(offset=offset, mask=mask) if modulated else given._replace(offset=offset), **options, sides=sides
    )
    taps = operation.taps._replace(joined=modulated, mask_activation="sigmoid" if modulated else None)
    layer = Forward(operation._replace(taps=taps), output)
    return Viewed(Predicted(layer, predictor, Operands(result=output, predicted=predictor.output)), given, output.shape)


@declared(_check)
def predicted_conv(
    input: ArrayT,
    predictor_weight: Array,
    predictor_bias: Array | None,
    weight: Array,
    bias: Array | None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    modulated: bool = True,
    axes: str = "yx",
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    predictor_precision: str | None = None,
    backend: str | None = None,
) -> ArrayT:
    """Convolve images or volumes with taps that a plain convolution of the same geometry moves, and masks."""
    return run(predicted_conv, locals())
