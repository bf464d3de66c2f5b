"""Keeps a layer that has an activation from passing for one of PyTorch's convolutions.

Tools that merge adapters, fold norms or quantise find those by their class, and take them to be linear in the weight.
"""

import abc
import copyreg
import functools

from torch import nn

from numbadcn.ops.checks import finish_options

_BORROWED = "forward", "reset_parameters", "extra_repr", "__constants__", "__module__", "__doc__"


class Activatable(nn.Module, metaclass=abc.ABCMeta):
    """This mixin gives an `activation` to the convolution of PyTorch that follows it among a class's bases.

    With an activation, a layer changes its class to a twin: an instance of our class still, but not of PyTorch's.
    """

    def __init__(self, *args: object, activation: str | None = None, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode is {self.padding_mode!r}; expected 'zeros'")
        self._take_activation(activation)

    def _take_activation(self, activation: str | None) -> None:
        _watch_adapters()
        if not isinstance(self.padding, str) and str in map(type, self.padding):  # PyTorch has taken the word apart
            raise ValueError(f"padding is {''.join(self.padding)!r}; expected numbers, or a call of the function")
        self.activation = finish_options(activation, None)[0]
        kind = type(self)
        if self.activation and kind.__module__ == "numbadcn.torch" and isinstance(self, nn.modules.conv._ConvNd):
            self.__class__ = _twin_of(kind)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._take_activation(self.activation)


@functools.cache
def _twin_of(kind: type[Activatable]) -> type:
    def reduce(layer: nn.Module, protocol: int) -> tuple[object, ...]:
        return copyreg._reconstructor, (kind, object, None), layer.__getstate__()  # type: ignore[attr-defined]

    def initialise(layer: nn.Module, *args: object, **kwargs: object) -> None:
        layer.__class__ = kind
        layer.__init__(*args, **kwargs)

    members = {name: getattr(kind, name) for name in _BORROWED} | {"__reduce_ex__": reduce, "__init__": initialise}
    twin: type[Activatable] = abc.ABCMeta(kind.__name__, kind.__bases__[:1], members)  # type: ignore[assignment]
    return kind.register(twin)


def _refuse_adapter(parent: nn.Module, name: str, child: nn.Module) -> None:
    """Refuse to let PEFT adapt, as its `base_layer`, an activated layer of a user's subclass, which has no twin."""
    is_adapted = name == "base_layer" and hasattr(parent, "merge")
    if is_adapted and isinstance(child, Activatable) and child.activation:
        raise ValueError(
            f"the {type(child).__name__} has activation={child.activation!r}, so merging an adapter would change its "
            "result; expected activation=None, with the activation as a layer of its own"
        )


@functools.cache
def _watch_adapters() -> None:
    nn.modules.module.register_module_module_registration_hook(_refuse_adapter)
