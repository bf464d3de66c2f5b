"""Passes an installation on to the Python processes that this one starts."""

import contextlib
import json
import multiprocessing.spawn
import os
import sys
from pathlib import Path
from typing import NamedTuple

from numbadcn.compat._mending import Mender

_STARTUP = str(Path(__file__).resolve().with_name("startup"))  # whose `sitecustomize` reads `NUMBADCN_INSTALLED`


def _set_variable(name: str, value: str | None) -> None:
    os.environ.pop(name, None) if value is None else os.environ.update({name: value})


class Inheritance(NamedTuple):
    """An inheritance has `install`'s options, and the patterns of the names of the modules that it may change."""

    force: list[str]
    torchvision: bool
    grid_sample: bool
    patterns: list[str]

    def pass_on(self, mender: Mender, undo: contextlib.ExitStack) -> None:
        """Reach each new process by its environment, and the workers of a running forkserver by their data."""
        folders = [_STARTUP, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        variables = {
            "PYTHONPATH": os.pathsep.join(dict.fromkeys(folders)),
            "NUMBADCN_INSTALLED": json.dumps(self._asdict() | {"prefix": sys.prefix}),
        }
        for name, value in variables.items():
            undo.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        usual = multiprocessing.spawn.get_preparation_data
        mender.set(multiprocessing.spawn, "get_preparation_data", lambda name: usual(name) | {"numbadcn": self})

    def __reduce__(self) -> tuple[object, ...]:
        """Install as the data is unpickled, which is before the worker imports the main script again."""
        options = {name: each for name, each in self._asdict().items() if name != "patterns"}
        call = f"numbadcn.compat.install(**{options!r}, quiet=True)"
        return exec, (f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import numbadcn.compat; {call}", {})
