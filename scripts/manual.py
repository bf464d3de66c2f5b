"""Builds the manual as a site with search, in `build/manual/site`. A broken link or a bad docstring stops it.

    python scripts/manual.py [serve]

The pages lie as they do in the repository, so the same links work in both. The notebooks become pages with their stored
pictures, and each public package has a page that is made from its docstrings.
"""

import importlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from nbconvert import MarkdownExporter

import numbadcn
from numbadcn.ops.declaration import DECLARED

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "manual"
PAGES = BUILD / "pages"
SUBPACKAGES = "torch", "jax", "layers", "models", "formats", "viz", "viz.fields", "compat"
PACKAGES = "numbadcn", *(f"numbadcn.{name}" for name in SUBPACKAGES)

Entry = str | dict[str, "str | list[Entry]"]  # of the navigation
_LINK = re.compile(r"\[([^\[\]]+)]\((?!https?:)([^)#]+)(#[^)]*)?\)")


def _relinked(text: str, folder: Path) -> str:
    """Return a page whose links lead to the site's pages. A link to source code leaves its words."""

    def link(found: re.Match[str]) -> str:
        words, target, anchor = found.groups("")
        path = (folder / target).resolve()
        if path.exists() and path.relative_to(ROOT).parts[0] in ("numbadcn", "scripts", "tests"):
            return words
        return f"[{words}]({target.replace('.ipynb', '.md')}{anchor})"

    return _LINK.sub(link, text)


def _write(name: str, content: str | bytes) -> str:
    (path := PAGES / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def _notebook_page(path: Path) -> str:
    text, resources = MarkdownExporter().from_filename(str(path), {"output_files_dir": path.stem})
    for name, picture in resources["outputs"].items():
        _write(f"notebooks/{name}", picture)
    _write(f"notebooks/{path.name}", path.read_bytes())
    return _write(
        f"notebooks/{path.stem}.md", f"{_relinked(text, path.parent)}\n\n[Download this notebook]({path.name})\n"
    )


def _reference_page(name: str) -> Entry:
    """Write a package's page. Backward functions and twins are only listed, as they follow from their operations."""
    package = importlib.import_module(name)
    members = sorted(package.__all__, key=str.lower)
    twins = [each for each in members if package is not numbadcn and getattr(numbadcn, each, None) in DECLARED]
    parts = [f"# `{name}`", package.__doc__]
    if twins:
        links = ", ".join(f"[`{each}`](numbadcn.md#numbadcn.{each})" for each in twins)
        parts += [f"These functions take the arguments of numbadcn's own, and have gradients: {links}."]
    for member in (each for each in members if each not in twins):
        is_backward = member.endswith("_backward")
        parts += [
            f"Its [gradients](../docs/training.md#gradients) come from `{member}`."
            if is_backward
            else f"::: {name}.{member}"
        ]
    return {name: _write(f"reference/{name}.md", "\n\n".join(parts))}


def _navigation(notebooks: list[Entry], references: list[Entry]) -> list[Entry]:
    """Return the README's tables of pages as the site's sections, so that they are listed once."""
    sections = re.findall(
        r"^\| (\w[\w ]*) \|.*\n\|[-|]+\n((?:\| \[.*\n)+)", (ROOT / "README.md").read_text("utf-8"), re.M
    )
    listed: dict[str, list[Entry]] = {
        title: [{words: target} for words, target in re.findall(r"^\| \[(.+?)]\((.+?)\)", rows, re.M)]
        for title, rows in sections
    }
    listed["Reference"] += references
    return [{"numbadcn": "README.md"}, {"Notebooks": notebooks}, *({title: pages} for title, pages in listed.items())]


def main() -> None:
    shutil.rmtree(BUILD, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES / "docs")
    for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.md")):
        _write(path.relative_to(ROOT).as_posix(), _relinked(path.read_text("utf-8"), path.parent))
    notebooks: list[Entry] = [
        {"The course": "notebooks/README.md"},
        *map(_notebook_page, sorted(ROOT.glob("notebooks/*.ipynb"))),
    ]
    navigation = _navigation(notebooks, [*map(_reference_page, PACKAGES)])
    settings = (ROOT / "scripts" / "manual.yml").read_text("utf-8")
    (BUILD / "mkdocs.yml").write_text(f"{settings}nav: {json.dumps(navigation)}\n", "utf-8")
    command = sys.argv[1:] or ["build", "--strict"]
    raise SystemExit(subprocess.run([sys.executable, "-m", "zensical", *command], cwd=BUILD, check=False).returncode)


if __name__ == "__main__":
    main()
