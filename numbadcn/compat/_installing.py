"""Installs an import hook that stands in for missing compiled modules, and mends the code that calls them."""

import contextlib
import importlib
import importlib.abc
import inspect
import multiprocessing.spawn
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, Optional
from unittest import mock

import torch
from torch import Tensor

import numbadcn.torch
from numbadcn.compat._fallback import is_left_to_torchvision
from numbadcn.compat._stand_ins import ADDED, DETECTRON2, FLASH_SOURCE, STAND_INS, WITHDRAWN, WRAPPERS
from numbadcn.core.waiting import announce
from numbadcn.torch.conversion.recognition import ours_for

_TORCHVISION, _ABSENT = "torchvision.ops.deform_conv", object()
_COMPILED = [name for name in STAND_INS if not name.startswith("DCNv4.")] + ["detectron2._C"]
# These three names are also given to torchvision's module, where the last is its function as it was.
_numbadcn_deform_conv2d, _numbadcn_is_left = numbadcn.torch.deform_conv2d, is_left_to_torchvision
_numbadcn_original: Callable[..., Tensor]


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,  # noqa: UP045 (TorchScript looks these names up among torchvision's)
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    mask: Optional[Tensor] = None,  # noqa: UP045
) -> Tensor:
    """Run torchvision's call on our kernels. Its function is given this code, which reaches every reference to it."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this test)
        if _numbadcn_is_left(input):
            return _numbadcn_original(input, offset, weight, bias, stride, padding, dilation, mask)  # noqa: F821
    return _numbadcn_deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)


class _Members(importlib.abc.Loader):
    def __init__(self, members: Mapping[str, object]) -> None:
        self.members = members

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self.members)


class _Mending(importlib.abc.Loader):
    """Loads a module as usual, inside a context manager."""

    def __init__(self, loader: Any, around: Any) -> None:
        self._loader, self._around = loader, around

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with self._around(module):
            self._loader.exec_module(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _is_stand_in(module: object) -> bool:
    return isinstance(getattr(module, "__loader__", None), _Members)


class _Installation(importlib.abc.MetaPathFinder):
    def __init__(self, forced: frozenset[str], torchvision: bool) -> None:
        self.forced, self.torchvision, self.undo = forced, torchvision, contextlib.ExitStack()

    def _real(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        finders = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        return next(filter(None, (each.find_spec(name, path) for each in finders)), None)

    def stands_in_for(self, name: str) -> bool:
        """Return whether a module is forced or missing. A bare folder, such as an unbuilt clone, counts as missing."""
        if name in self.forced:
            return True
        path, spec = None, None
        for count in range(1, name.count(".") + 2):
            part = ".".join(name.split(".")[:count])
            if (module := sys.modules.get(part)) and not _is_stand_in(module):
                path = getattr(module, "__path__", [])
                spec = getattr(module, "__spec__", None) or ModuleSpec(part, None, origin=part)
            elif spec := self._real(part, path):
                path = spec.submodule_search_locations or []
            else:
                return True
        return spec is None or spec.origin is None

    def _members_for(self, name: str, path: Sequence[str] | None) -> Mapping[str, object] | None:
        package, _, last = name.rpartition(".")
        if last == "dcn_v2":  # vendored anywhere. The copy that has `dcn_v2_func` cannot run since PyTorch 1.0
            real = self._real(name, path)
            is_ancient = real and real.origin and Path(real.origin).with_name("dcn_v2_func.py").exists()
            return STAND_INS[last] if not real or is_ancient or last in self.forced else None
        if last.startswith("DCNv2"):  # its folder, which a clone without submodules lacks
            return None if self._real(name, path) else {}
        if name in WITHDRAWN:
            user, members = WITHDRAWN[name]
            return members if user in sys.modules and not self._real(name, path) else None
        if name == FLASH_SOURCE:
            return STAND_INS[name] if self.stands_in_for("DCNv4.ext") or _is_stand_in(sys.modules[package]) else None
        is_needed = name in STAND_INS and (_is_stand_in(sys.modules.get(package)) or self.stands_in_for(name))
        return STAND_INS[name] if is_needed else None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (members := self._members_for(name, path)) is not None:
            is_package = not members or any(other.startswith(f"{name}.") for other in STAND_INS)
            return ModuleSpec(name, _Members(members), origin="numbadcn.compat", is_package=is_package)
        if self._mends(name) and (real := self._real(name, path)):
            real.loader = _Mending(real.loader, self._mending)
            return real
        return None

    def _mends(self, name: str) -> bool:
        if name in WRAPPERS:
            return self.stands_in_for(WRAPPERS[name])
        return name in ADDED or (name == _TORCHVISION and self.torchvision)

    def _set(self, owner: object, name: str, value: object) -> None:
        old = getattr(owner, name) if inspect.isfunction(owner) else vars(owner).get(name, _ABSENT)
        self.undo.callback(*((delattr, owner, name) if old is _ABSENT else (setattr, owner, name, old)))
        setattr(owner, name, value)

    @contextlib.contextmanager
    def _mending(self, module: ModuleType) -> Iterator[None]:
        if module.__name__.startswith("detectron2"):
            with mock.patch.object(sys.modules["detectron2"], "_C", SimpleNamespace(**DETECTRON2), create=True):
                yield
        else:
            yield
        for name, value in ADDED.get(module.__name__, {}).items():
            self._set(module, name, getattr(module, name, value))
        if module.__name__ == _TORCHVISION:
            self._set(module, "_numbadcn_deform_conv2d", _numbadcn_deform_conv2d)
            self._set(module, "_numbadcn_is_left", _numbadcn_is_left)
            self._set(module, "_numbadcn_original", FunctionType(module.deform_conv2d.__code__, vars(module)))
            self._set(module.deform_conv2d, "__code__", deform_conv2d.__code__)
            return
        for name, value in list(vars(module).items()):
            if not inspect.isfunction(value) and (ours := ours_for(value)):  # a fallback in PyTorch stays theirs
                self._set(*((value, "apply", staticmethod(ours)) if inspect.isclass(value) else (module, name, ours)))

    def _mend_imported(self, module: ModuleType) -> None:
        """Mend a module that has swallowed the error of its missing extension, and those that hold its functions."""
        before, compiled = dict(vars(module)), WRAPPERS.get(module.__name__)
        with self._mending(module):
            if compiled == "detectron2._C":  # it has put dummies in its classes' place
                module.__loader__.exec_module(module)  # type: ignore[union-attr]
            elif compiled:
                self._set(module, compiled.rpartition(".")[2], importlib.import_module(compiled))
        changed = {
            id(old): vars(module)[name]
            for name, old in before.items()
            if callable(old) and vars(module)[name] is not old
        }
        for other in [each for each in list(sys.modules.values()) if isinstance(each, ModuleType) and changed]:
            for name in [name for name, value in vars(other).items() if id(value) in changed]:
                self._set(other, name, changed[id(vars(other)[name])])

    def _add_distribution(self) -> None:
        folder = self.undo.enter_context(tempfile.TemporaryDirectory(prefix="numbadcn-"))
        Path(folder, "DCNv3-1.1.egg-info").write_text("Metadata-Version: 1.1\nName: DCNv3\nVersion: 1.1\n", "utf-8")
        sys.path.append(folder)
        self.undo.callback(lambda: sys.path.remove(folder) if folder in sys.path else None)
        if resources := getattr(sys.modules.get("pkg_resources"), "working_set", None):
            resources.add_entry(folder)

    def _pass_to_spawned_processes(self) -> None:
        """Install in each spawned process, such as a DataLoader's worker, before it imports the main script again."""
        usual, options = multiprocessing.spawn.get_preparation_data, (sorted(self.forced), self.torchvision)

        class Installs:
            def __reduce__(self) -> tuple[object, ...]:
                call = "numbadcn.compat.install(force={!r}, torchvision={!r}, quiet=True)".format(*options)
                code = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import numbadcn.compat; {call}"
                return exec, (code, {})

        self._set(multiprocessing.spawn, "get_preparation_data", lambda name: usual(name) | {"numbadcn": Installs()})

    def _forget_stand_ins(self) -> None:
        for name, module in list(sys.modules.items()):
            if isinstance(module, ModuleType) and isinstance(vars(module).get("__loader__"), _Members):
                package, _, last = name.rpartition(".")
                del sys.modules[name]
                getattr(sys.modules.get(package), "__dict__", {}).pop(last, None)

    def begin(self) -> None:
        for name in self.forced & sys.modules.keys():
            self.undo.callback(sys.modules.__setitem__, name, sys.modules.pop(name))
        sys.meta_path.insert(0, self)
        self.undo.callback(sys.meta_path.remove, self)
        self.undo.callback(self._forget_stand_ins)
        self._pass_to_spawned_processes()
        if self.stands_in_for("DCNv3"):
            self._add_distribution()
        for name in (_TORCHVISION, *ADDED, *WRAPPERS):
            if name in sys.modules and self._mends(name):
                self._mend_imported(sys.modules[name])


_installed: list[_Installation] = []


def install(*, force: bool | str | Iterable[str] = False, torchvision: bool = True, quiet: bool = False) -> list[str]:
    """Stand in for the compiled modules of DCNv2 to DCNv4, Deformable DETR, mmcv and others, where they are missing.

    Call it before or after the imports of a codebase. It says on stderr what it did.

    Args:
        force: Modules to hide though they are installed, such as "mmcv._ext" when that is broken; or `True` for all.
        torchvision: Whether torchvision's `deform_conv2d`, and so its layer, runs our kernels too.
        quiet: Says nothing.

    Returns:
        The names of the modules that it stands in for.
    """
    forced = frozenset(_COMPILED if force is True else [force] if isinstance(force, str) else force or ())
    if unknown := sorted(forced - {*_COMPILED, "DCNv4.ext"}):
        raise ValueError(f"force has {unknown[0]!r}; expected some of {', '.join(_COMPILED)}")
    if not _installed or (_installed[0].forced, _installed[0].torchvision) != (forced, torchvision):
        uninstall()
        _installed.append(_Installation(forced, torchvision))
        _installed[0].begin()
    names = list(filter(_installed[0].stands_in_for, _COMPILED))
    if not quiet:
        left = f" Left as they are installed: {', '.join(each for each in _COMPILED if each not in names)}."
        also = " torchvision's deform_conv2d runs on numbadcn."
        announce(f"standing in for {', '.join(names) or 'nothing'}.{also * torchvision}{left * (names != _COMPILED)}")
    return names


def uninstall() -> None:
    """Undo `install`. A module that has imported a stand-in keeps it."""
    while _installed:
        _installed.pop().undo.close()
