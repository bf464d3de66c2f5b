"""Mends other codebases' Python modules as they are imported, in ways that can be undone."""

import contextlib
import fnmatch
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace

import torch
from torch import nn

from numbadcn.compat import _torchvision
from numbadcn.compat._stand_ins import ADDED, BUILT
from numbadcn.torch.conversion import warps
from numbadcn.torch.conversion.recognition import ours_for

TORCHVISION = "torchvision.ops.deform_conv"
ORIGIN = "numbadcn.compat"  # of a stand-in module's spec
_ABSENT, _PREFIX = object(), "_numbadcn_"


def is_stand_in(module: object) -> bool:
    return isinstance(module, ModuleType) and getattr(vars(module).get("__spec__"), "origin", None) == ORIGIN


def _renamed(code: CodeType, names: Mapping[str, str]) -> CodeType:
    constants = tuple(_renamed(each, names) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_names=tuple(names.get(name, name) for name in code.co_names), co_consts=constants)


def _methods(module: ModuleType, base: type) -> Iterator[FunctionType]:
    """Yield the methods, without their decorators, of the subclasses of `base` that a module defines."""
    for kind in list(vars(module).values()):
        if inspect.isclass(kind) and issubclass(kind, base) and kind.__module__ == module.__name__:
            members = (inspect.unwrap(getattr(each, "__func__", each)) for each in vars(kind).values())
            yield from (each for each in members if isinstance(each, FunctionType))


def _overlaid(module: ModuleType, **members: object) -> ModuleType:
    view = ModuleType(module.__name__)
    vars(view).update(members, __getattr__=functools.partial(getattr, module))
    return view


def _without_building(load: Callable[..., object]) -> Callable[..., object]:
    """Return a version of PyTorch's `load` that builds a known extension only for a member that we lack."""

    @functools.wraps(load)
    def lazy_load(name: str, sources: str | Iterable[str], *args: object, **kwargs: object) -> object:
        sources = [sources] if isinstance(sources, str) else list(sources)
        paths = [f"/{PurePath(each).as_posix()}" for each in sources]
        members = next((each for pattern, each in BUILT.items() if fnmatch.filter(paths, pattern)), None)
        build = functools.cache(functools.partial(load, name, sources, *args, **kwargs))
        if members is None or not kwargs.get("is_python_module", True):
            return build()

        def member(name: str) -> object:
            if name.startswith("__"):
                raise AttributeError(name)
            return getattr(build(), name)

        module = ModuleType(name)
        vars(module).update(members, __getattr__=member, __spec__=SimpleNamespace(origin=ORIGIN))
        return module

    return lazy_load


class Mender:
    """A mender changes modules, and adds to `undo` what changes them back."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo
        self.by_name: dict[str, Callable[[ModuleType], None]] = {
            **dict.fromkeys(ADDED, self._add_names),
            TORCHVISION: self._replace_torchvisions,
            "torch.utils.cpp_extension": lambda module: self.set(module, "load", _without_building(module.load)),
            "basicsr.archs.basicvsrpp_arch": self._build_as_with_a_gpu,
        }

    def set(self, owner: object, name: str, value: object) -> None:
        old = getattr(owner, name) if inspect.isfunction(owner) else vars(owner).get(name, _ABSENT)
        self._undo.callback(*((delattr, owner, name) if old is _ABSENT else (setattr, owner, name, old)))
        setattr(owner, name, value)

    def _rename(self, functions: Iterable[FunctionType], old: str, new: str) -> None:
        for function in functions:
            if (code := _renamed(function.__code__, {old: new})) != function.__code__:
                self.set(function, "__code__", code)

    def _redirect(self, module: ModuleType, functions: Iterable[FunctionType], name: str, value: object) -> None:
        """Make some of a module's functions find `value` where they read one of its globals."""
        vars(module)[_PREFIX + name] = value  # it stays, for any call that is under way when this is undone
        self._rename(functions, name, _PREFIX + name)

    def _add_names(self, module: ModuleType) -> None:
        for name, value in ADDED[module.__name__].items():
            self.set(module, name, getattr(module, name, value))

    def _replace_torchvisions(self, module: ModuleType) -> None:
        for name in ("_numbadcn_deform_conv2d", "_numbadcn_is_left"):
            self.set(module, name, getattr(_torchvision, name))
        self.set(module, "_numbadcn_original", FunctionType(module.deform_conv2d.__code__, vars(module)))
        self.set(module.deform_conv2d, "__code__", _torchvision.deform_conv2d.__code__)

    def _build_as_with_a_gpu(self, module: ModuleType) -> None:
        """Make BasicVSR++ build its alignment layers, which it leaves out where PyTorch finds no GPU."""
        constructors = (each for each in _methods(module, nn.Module) if each.__name__ == "__init__")
        pretending = _overlaid(torch, cuda=_overlaid(torch.cuda, is_available=lambda: True))
        self._redirect(module, constructors, "torch", pretending)

    def replace_grid_sample(self) -> None:
        """Make PyTorch's `grid_sample` end in our kernels, which reaches every reference to it."""
        ours = _overlaid(torch, grid_sampler=warps.grid_sampler)
        self._redirect(nn.functional, [nn.functional.grid_sample], "torch", ours)

    def replace_functions(self, module: ModuleType) -> None:
        """Put our operations in the place of a known wrapper's `autograd.Function`s.

        Its layers also call ours in place of any fallback in PyTorch. The fallback itself stays, to be compared with.
        """
        for name, value in list(vars(module).items()):
            if not (ours := ours_for(value)):
                continue
            if inspect.isfunction(value):
                self._redirect(module, _methods(module, nn.Module), name, ours)
            else:
                self.set(*((value, "apply", staticmethod(ours)) if inspect.isclass(value) else (module, name, ours)))

    def allow_any_device(self, module: ModuleType) -> None:
        """Make the `autograd.Function`s over a stand-in take every tensor for a GPU's, as they refuse others."""
        if any(map(is_stand_in, vars(module).values())):
            self._rename(_methods(module, torch.autograd.Function), "is_cuda", "dim")  # a method, and so always true
