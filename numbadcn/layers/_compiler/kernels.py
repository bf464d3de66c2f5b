"""Defines the steps that read more than one element for each result. Each is one call, once its places are known."""

from collections.abc import Callable
from typing import NamedTuple, cast

from numbadcn.core.geometry import Padding, PerAxis
from numbadcn.core.specs import Spec
from numbadcn.layers._filters import Filters, Finish
from numbadcn.ops.declaration import DECLARED
from numbadcn.ops.deform import check_convolution
from numbadcn.ops.points import sample
from numbadcn.ops.views import Viewed
from numbadcn.ops.warping import grid_sample
from numbadcn.problems import Forward, Grid, Operands, Pooling
from numbadcn.problems.network import Call, Place, Stored
from numbadcn.problems.warping import Warp
from numbadcn.sampling.rules import Borders, Interpolations, Rule


class Convolve(NamedTuple):
    """This step is a plain or a transposed convolution. If it has `gaps`, some outputs are filled in beforehand."""

    problem: Callable[[Spec], Grid]
    filters: Filters
    gaps: bool = False

    def call(self, finish: Finish, output: Place, *inputs: Place) -> Call:
        image = inputs[0].as_pixels()
        return self.filters.call(self.problem(image.spec), finish, output.as_pixels(), input=image)


class Deform(NamedTuple):
    """This step is a deformable convolution of an image, an offset and any mask, which may still need a `sigmoid`."""

    filters: Filters
    geometry: tuple[PerAxis, Padding, PerAxis]
    rule: Rule
    sigmoid: bool = False

    def problem(self, *specs: Spec) -> Forward:
        given = Operands(*specs)._replace(weight=self.filters.spec(specs[0].dtype))
        operation, output = check_convolution(given, *self.geometry)
        taps = operation.taps._replace(rule=self.rule, mask_activation="sigmoid" if self.sigmoid else None)
        return Forward(operation._replace(taps=taps), output)

    def call(self, finish: Finish, output: Place, *inputs: Place) -> Call:
        operands = dict(zip(Operands._fields, inputs, strict=False))
        return self.filters.call(self.problem(*(each.spec for each in inputs)), finish, output, **operands)


class Pool(NamedTuple):
    """This step pools an image's windows."""

    problem: Callable[[Spec], Pooling]

    def call(self, finish: Finish, output: Place, *inputs: Place) -> Call:
        output = output.as_pixels()
        return Call(self.problem(inputs[0].spec)._replace(output=output.spec), output, Operands(inputs[0]))


class Sample(NamedTuple):
    """This step samples an image or a volume at points (N, *out, axes).

    They are a resize's, in pixels and in the array's order of axes. With `align_corners`, they are a learned grid.
    """

    interpolation: Interpolations
    border: Borders
    align_corners: bool | None = None

    @property
    def is_learned(self) -> bool:
        return self.align_corners is not None

    def call(self, finish: Finish, output: Place, *inputs: Place) -> Call:
        (image, points), (items, *sides), (step, *steps) = inputs, *inputs[1].spec[:2]
        if self.is_learned:
            found = DECLARED[grid_sample].check(Operands(image.spec, points.spec), *self)
        else:
            points = points.laid_out((items, 1, 1, *sides), (step, 0, 0, *steps))
            found = DECLARED[sample].check(Operands(image.spec, points.spec), self.interpolation, self.border)
        problem, seen, _ = cast(Viewed, found)
        operands = Operands[Place | Stored | int](image._replace(spec=seen.input), points._replace(spec=seen.offset))
        problem = cast(Forward | Warp, problem)._replace(output=output.spec)
        if isinstance(problem, Warp):
            problem = problem._replace(outputs=Operands(query=output.spec))
        return Call(problem, output, operands)


Kernel = Convolve | Deform | Pool | Sample
