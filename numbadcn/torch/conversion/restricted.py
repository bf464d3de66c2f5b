"""Runs our operation in place of a function that has more options than ours. Pickles of converted models name it."""

import inspect
import warnings
from collections.abc import Callable

import torch
from torch import Tensor


class Restricted:
    """This calls `ours` while the options of `theirs` are as they were in the trial, and otherwise calls `theirs`.

    Both take the same first `count` arguments, and the rest are the options. In the trial, each option had its value
    in `chosen`, or else its default. Every call must give those in `chosen`, as a `functools.partial` does.
    """

    def __init__(
        self, theirs: Callable[..., Tensor], ours: Callable[..., Tensor], count: int, chosen: dict[str, object]
    ) -> None:
        self.theirs, self.ours, self.count, self.chosen = theirs, ours, count, chosen
        parameters = inspect.signature(theirs).parameters
        self._names = tuple(parameters)
        self._tried = {name: chosen.get(name, parameters[name].default) for name in self._names[count:]}

    def __call__(self, *args: object, **kwargs: object) -> Tensor:
        given = dict(zip(self._names[: len(args)], args, strict=True)) | kwargs
        for name, tried in self._tried.items():
            option = given.pop(name, tried)
            if not (isinstance(option, type(tried)) and option == tried):
                if not torch.compiler.is_compiling():
                    message = f"{self.theirs.__name__} runs its own code: ours is not known to agree with this {name}"
                    warnings.warn(message, stacklevel=2)
                return self.theirs(*args, **kwargs)
        return self.ours(**given)

    def __reduce__(self) -> tuple[object, ...]:
        """Leave the defaults out of a pickle, which could not hold a lambda."""
        return Restricted, (self.theirs, self.ours, self.count, self.chosen)
