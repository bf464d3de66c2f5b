"""`numbadcn run` runs a script, after `numbadcn.compat.install()`."""

import runpy
import sys
from pathlib import Path


def run(script: str, arguments: list[str], module: bool, force: list[str]) -> None:
    if not (module or Path(script).exists()):
        raise SystemExit(f"numbadcn: {script} does not exist")
    sys.argv[:], sys.path[0] = [script, *arguments], str(Path.cwd() if module else Path(script).resolve().parent)
    try:
        from numbadcn import compat

        compat.install(force=force)
    except (ImportError, ValueError) as error:
        raise SystemExit(f"numbadcn: {error}") from None
    if module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")
