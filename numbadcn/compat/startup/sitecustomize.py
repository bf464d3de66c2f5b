"""Python runs this at the start of each process that inherits an installation's environment.

It loads nothing until the process imports a module that the installation would change. So other programs start as
quickly as ever, and a script can still set its variables before NumPy and PyTorch read them.
"""

from __future__ import annotations

import fnmatch
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))  # the folder that has numbadcn


class Trigger:
    """This finder calls `install`, which then takes its place, at the first import that fits one of the `patterns`.

    For `grid_sample`, it does so as soon as PyTorch has been imported.
    """

    installs_numbadcn = True

    def __init__(self, patterns: list[str], force: list[str], torchvision: bool, grid_sample: bool) -> None:
        self._patterns, self._force, self._torchvision, self._grid_sample = patterns, force, torchvision, grid_sample
        self._unfinished = 0

    def _install(self) -> None:
        sys.path += [_ROOT] * (_ROOT not in sys.path)
        self._unfinished += 1
        from numbadcn.compat import install

        install(force=self._force, torchvision=self._torchvision, grid_sample=self._grid_sample, quiet=True)

    def _installing_after(self, spec: ModuleSpec | None) -> ModuleSpec | None:
        """Return a spec of PyTorch's or ours. Once no such module is half imported, and PyTorch is there, install."""
        if spec and isinstance(loader := spec.loader, SourceFileLoader):

            def exec_module(module: ModuleType) -> None:
                self._unfinished += 1
                try:
                    SourceFileLoader.exec_module(loader, module)
                    if self._unfinished == 1 and "torch" in sys.modules and self in sys.meta_path:
                        self._install()
                finally:
                    self._unfinished -= 1

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if self._grid_sample and (name == "torch" or name.startswith("numbadcn.")):
            return self._installing_after(PathFinder.find_spec(name, path))
        if name.startswith("numbadcn") or not any(fnmatch.fnmatchcase(name, each) for each in self._patterns):
            return None
        self._install()
        return sys.meta_path[0].find_spec(name, path, target)


def _start() -> None:
    settings = json.loads(os.environ.get("NUMBADCN_INSTALLED", "{}"))
    if settings.pop("prefix", None) == sys.prefix:  # another environment's Python has other packages
        sys.meta_path.insert(0, Trigger(**settings))
    sys.path[:] = [each for each in sys.path if each != _HERE]
    hidden = PathFinder.find_spec("sitecustomize")  # such as Debian's
    if hidden and hidden.loader:
        module = sys.modules["sitecustomize"] = module_from_spec(hidden)
        hidden.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
