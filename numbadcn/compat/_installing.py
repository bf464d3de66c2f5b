"""Installs an import hook that stands in for missing compiled modules, and mends the code that calls them."""

import contextlib
import functools
import importlib
import importlib.abc
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import cast
from unittest import mock

from torch.nn.modules.module import register_module_module_registration_hook

from numbadcn.compat._inheriting import Inheritance
from numbadcn.compat._joining import notice
from numbadcn.compat._mending import ORIGIN, TORCHVISION, Mender, is_stand_in
from numbadcn.compat._stand_ins import DETECTRON2, FLASH_SOURCE, STAND_INS, VENDORED, WITHDRAWN, WRAPPERS, Members
from numbadcn.core.waiting import announce

_COMPILED = [name for name in STAND_INS if not name.startswith("DCNv4.")] + ["detectron2._C"]
_MAKE_DUMMIES = "detectron2._C", "detrex._C"  # without these, their wrappers put dummies in their classes' place
_IN_A_WRAPPERS_NAME = "deform"  # as the files that call a vendored extension have


class _Members(importlib.abc.Loader):
    def __init__(self, members: Members) -> None:
        self.members = members

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self.members)


class _Mending(importlib.abc.Loader):
    """This loader is a module's own, except that `run` is given the module, and that loader's way to execute it."""

    def __init__(self, spec: ModuleSpec, run: Callable[[ModuleType, Callable[[ModuleType], None]], None]) -> None:
        self._spec, self._loader, self._run = spec, cast(importlib.abc.Loader, spec.loader), run

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._run(module, self._loader.exec_module)

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)


def _is_missing(spec: ModuleSpec | None) -> bool:
    """Return whether there is no module. A bare folder, such as a clone that was never built, is none."""
    return spec is None or spec.origin is None


class _Installation(importlib.abc.MetaPathFinder):
    def __init__(self, forced: frozenset[str], torchvision: bool, grid_sample: bool) -> None:
        self.forced, self.torchvision, self.grid_sample = forced, torchvision, grid_sample
        self.undo = contextlib.ExitStack()
        self._mender = Mender(self.undo)
        if not torchvision:
            del self._mender.by_name[TORCHVISION]

    def _real(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        finders = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        return next(filter(None, (each.find_spec(name, path) for each in finders)), None)

    def stands_in_for(self, name: str) -> bool:
        """Return whether a module is forced or missing, without importing its packages."""
        if name in self.forced:
            return True
        path, spec, parts = None, None, name.split(".")
        for count, last in enumerate(parts, 1):
            if (module := sys.modules.get(part := ".".join(parts[:count]))) and not is_stand_in(module):
                path = getattr(module, "__path__", [])
                spec = getattr(module, "__spec__", None) or ModuleSpec(part, None, origin=part)
            # By its whole name, a folder with no `__init__.py` could be found only once its package was imported.
            elif spec := self._real(part, None) if path is None else PathFinder.find_spec(last, path):
                path = list(spec.submodule_search_locations or [])
            else:
                return True
        return _is_missing(spec)

    def _members_for(self, name: str, path: Sequence[str] | None) -> Members | None:
        package, _, last = name.rpartition(".")
        if last in VENDORED:  # the copy of DCNv2 that has `dcn_v2_func` cannot run since PyTorch 1.0
            real = self._real(name, path)
            is_ancient = last == "dcn_v2" and real and Path(real.origin or last).with_name("dcn_v2_func.py").exists()
            return VENDORED[last] if _is_missing(real) or is_ancient or {last, name} & self.forced else None
        if last.startswith("DCNv2"):  # its folder, which a clone without submodules lacks
            return None if self._real(name, path) else {}
        if name in WITHDRAWN:
            user, members = WITHDRAWN[name]
            return members if user in sys.modules and not self._real(name, path) else None
        if name == FLASH_SOURCE:
            return STAND_INS[name] if self.stands_in_for("DCNv4.ext") or is_stand_in(sys.modules[package]) else None
        is_needed = name in STAND_INS and (is_stand_in(sys.modules.get(package)) or self.stands_in_for(name))
        return STAND_INS[name] if is_needed else None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (members := self._members_for(name, path)) is not None:
            is_package = not members or any(other.startswith(f"{name}.") for other in STAND_INS)
            spec = ModuleSpec(name, _Members(members), origin=ORIGIN, is_package=is_package)
            if (real := self._real(name, path)) and _is_missing(
                real
            ):  # the files in a bare folder can still be imported
                spec.submodule_search_locations = list(real.submodule_search_locations or [])
            return spec
        is_mended = name in WRAPPERS or name in self._mender.by_name or _IN_A_WRAPPERS_NAME in name.rpartition(".")[2]
        if is_mended and (real := self._real(name, path)) and isinstance(real.loader, SourceFileLoader):
            real.loader = _Mending(real, self._mend)
            return real
        return None

    def _wraps_a_stand_in(self, name: str) -> bool:
        return name in WRAPPERS and self.stands_in_for(WRAPPERS[name])

    def _mend(self, module: ModuleType, execute: Callable[[ModuleType], None]) -> None:
        is_known = self._wraps_a_stand_in(name := module.__name__)
        if is_known and name.startswith("detectron2"):
            with mock.patch.object(sys.modules["detectron2"], "_C", SimpleNamespace(**DETECTRON2), create=True):
                execute(module)
        else:
            execute(module)
        usual = self._mender.replace_functions if is_known else self._mender.allow_any_device
        self._mender.by_name.get(name, usual)(module)

    def _mend_imported(self, module: ModuleType) -> None:
        """Mend a module that has swallowed the error of its missing extension, and those that hold its functions."""

        def execute(module: ModuleType) -> None:
            if compiled in _MAKE_DUMMIES:
                cast(importlib.abc.Loader, module.__loader__).exec_module(module)
            elif compiled:
                self._mender.set(module, compiled.rpartition(".")[2], importlib.import_module(compiled))

        before, compiled = dict(vars(module)), WRAPPERS.get(module.__name__)
        self._mend(module, execute)
        changed = {
            id(old): vars(module)[name]
            for name, old in before.items()
            if callable(old) and vars(module)[name] is not old
        }
        for other in [each for each in list(sys.modules.values()) if isinstance(each, ModuleType) and changed]:
            for name in [name for name, value in vars(other).items() if id(value) in changed]:
                self._mender.set(other, name, changed[id(vars(other)[name])])

    def _add_distribution(self) -> None:
        folder = self.undo.enter_context(tempfile.TemporaryDirectory(prefix="numbadcn-"))
        Path(folder, "DCNv3-1.1.egg-info").write_text("Metadata-Version: 1.1\nName: DCNv3\nVersion: 1.1\n", "utf-8")
        sys.path.append(folder)
        self.undo.callback(lambda: sys.path.remove(folder) if folder in sys.path else None)
        if resources := getattr(sys.modules.get("pkg_resources"), "working_set", None):
            resources.add_entry(folder)

    def _forget_stand_ins(self) -> None:
        for name, module in list(sys.modules.items()):
            if is_stand_in(module):
                package, _, last = name.rpartition(".")
                del sys.modules[name]
                getattr(sys.modules.get(package), "__dict__", {}).pop(last, None)

    def begin(self) -> None:
        for name in self.forced & sys.modules.keys():
            self.undo.callback(sys.modules.__setitem__, name, sys.modules.pop(name))
        sys.meta_path[:] = [self, *(each for each in sys.meta_path if not hasattr(each, "installs_numbadcn"))]
        self.undo.callback(sys.meta_path.remove, self)
        self.undo.callback(self._forget_stand_ins)
        mended = [*self._mender.by_name, *WRAPPERS]
        patterns = [*STAND_INS, *mended, *(f"*.{name}" for name in VENDORED), "*DCNv2*", f"*{_IN_A_WRAPPERS_NAME}*"]
        Inheritance(sorted(self.forced), self.torchvision, self.grid_sample, patterns).pass_on(self._mender, self.undo)
        if self.grid_sample:
            self._mender.replace_grid_sample()
        self.undo.enter_context(register_module_module_registration_hook(functools.partial(notice, self._mender)))
        if self.stands_in_for("DCNv3"):
            self._add_distribution()
        for name in mended:
            if name in sys.modules and (name not in WRAPPERS or self._wraps_a_stand_in(name)):
                self._mend_imported(sys.modules[name])


_installed: list[_Installation] = []


def install(
    *,
    force: bool | str | Iterable[str] = False,
    torchvision: bool = True,
    grid_sample: bool = False,
    quiet: bool = False,
) -> list[str]:
    """Stand in for the compiled modules of DCNv2 to DCNv4, Deformable DETR, mmcv and others, where they are missing.

    Call it before or after the imports of a codebase. It says on stderr what it did.

    Args:
        force: Modules to hide though they are installed, such as "mmcv._ext" when that is broken; or `True` for all.
        torchvision: Whether torchvision's `deform_conv2d`, and so its layer, runs our kernels too.
        grid_sample: Whether PyTorch's `grid_sample` does.
        quiet: Says nothing.

    Returns:
        The names of the modules that it stands in for.

    Examples:
        >>> "DCNv3" in nd.compat.install(quiet=True)
        True
        >>> import DCNv3
        >>> nd.compat.uninstall()
    """
    forced = frozenset(_COMPILED if force is True else [force] if isinstance(force, str) else force or ())
    if unknown := sorted(forced - {*_COMPILED, "DCNv4.ext"}):
        raise ValueError(f"force has {unknown[0]!r}; expected some of {', '.join(_COMPILED)}")
    options = forced, torchvision, grid_sample
    if [(each.forced, each.torchvision, each.grid_sample) for each in _installed] != [options]:
        uninstall()
        _installed.append(_Installation(*options))
        _installed[0].begin()
    names = list(filter(_installed[0].stands_in_for, _COMPILED))
    if not quiet:
        left = f" Left as they are installed: {', '.join(each for each in _COMPILED if each not in names)}."
        also = " torchvision's deform_conv2d runs on numbadcn." * torchvision
        also += " PyTorch's grid_sample runs on numbadcn." * grid_sample
        announce(f"standing in for {', '.join(names) or 'nothing'}.{also}{left * (names != _COMPILED)}")
    return names


def uninstall() -> None:
    """Undo `install`. A module that has imported a stand-in keeps it.

    Examples:
        >>> names = nd.compat.install(quiet=True)
        >>> nd.compat.uninstall()
    """
    while _installed:
        _installed.pop().undo.close()
