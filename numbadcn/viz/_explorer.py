"""The interactive view: one HTML page that holds its own script and data."""

import html
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from numbadcn import layers as inference
from numbadcn._files import replacing
from numbadcn._geometry import whole_number
from numbadcn.sampling.corners import neighbours_graph
from numbadcn.sampling.rules import DEFAULT, Rule
from numbadcn.sampling.source import as_javascript
from numbadcn.viz._layer import Layer, as_list, chain
from numbadcn.viz._page_data import page_data
from numbadcn.viz._pictures import pictures
from numbadcn.viz._recording import record
from numbadcn.viz._summary import problem_of, warn_of
from numbadcn.viz._tracing import Layers

_PAGE_BYTES = 60_000  # the page without its data, as escaped in a notebook, with room to spare


def _rules_script(rules: Sequence[Rule]) -> str:
    pairs = (f"[{', '.join(as_javascript(neighbours_graph(rule, axis)) for axis in (1, 2))}]" for rule in rules)
    return f"const rules = [{', '.join(pairs)}];"


class Explorer:
    """What `explore` returns. It shows itself in Jupyter; `notes` say how its data was thinned."""

    def __init__(self, data: dict[str, Any], rules: Sequence[Rule] = (DEFAULT,)) -> None:
        self.notes: list[str] = data["notes"]
        files = resources.files("numbadcn.viz") / "page"
        page, style, *scripts = (
            (files / name).read_text("utf-8")
            for name in ("page.html", "page.css", "model.js", "draw.js", "controls.js")
        )
        # With no "<" left in it, no name can end the element that holds the data.
        payload = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
        page = page.replace("/* style */", style).replace("/* script */", "\n".join([_rules_script(rules), *scripts]))
        self._page = page.replace("/* data */", payload)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML file, which needs no network."""
        with replacing(Path(path).expanduser()) as file:
            file.write(self._page.encode())

    def __repr__(self) -> str:
        return f"<Explorer: {len(self._page) / 1e6:.1f} MB; display it in Jupyter, or save('explorer.html')>"

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" title="numbadcn explorer" style="width:100%;height:660px;border:0"'
        hint = "<small>If no explorer shows above, trust or run this notebook.</small>"
        return f'<div><iframe {frame} srcdoc="{html.escape(self._page)}"></iframe>{hint}</div>'


def _outline(layers: list[Layer]) -> list[Any]:
    return [(layer.offset.shape, layer._window, layer._rule, layer.mask is None) for layer in layers]


def explore(
    source: Any,
    layers: Any = None,
    /,
    *,
    steps: Sequence[Layers] | Mapping[Any, Layers] | None = None,
    image: Any = None,
    max_bytes: int = 10_000_000,
) -> Explorer:
    """Look around a network's offsets: hover, pin, switch layer, group and item, trace, and slide over steps.

        explore(image, layers)          one `Layer`, or several in the order that they run
        explore(image, steps=history)   such layers for each training step; a dict's keys label them
        explore(model, input)           what `record` finds, over `input` or over another `image`

    If the page would pass `max_bytes`, offsets are rounded and then thinned, with a warning.
    """
    if hasattr(source, "named_modules") or isinstance(source, inference.Layer):
        if layers is None or steps is not None:
            raise TypeError("explore(model, input) needs the model's input and takes no steps; see viz.record")
        source, layers = layers if image is None else image, record(source, layers)
    elif image is not None:
        raise TypeError("image is given twice; expected image= only beside a model")
    if (layers is None) == (steps is None):
        raise TypeError("explore expects either layers or steps=, and not both")

    labelled = steps if isinstance(steps, Mapping) else dict(enumerate([layers] if steps is None else steps))
    if not labelled:
        raise ValueError("steps is empty; expected at least one")
    listed = {str(label): as_list(step) for label, step in labelled.items()}
    first = next(iter(listed.values()))
    backgrounds = pictures(source, len(first[0].offset))
    history = {label: chain(step, backgrounds.shape[1:3]) for label, step in listed.items()}
    first, problems = next(iter(history.values())), []
    for label, step in history.items():
        if _outline(step) != _outline(first):
            raise ValueError(
                f"step {label} has {step}; expected the shapes, geometry and rules of the first step, {first}"
            )
        problems.append([problem_of(layer) for layer in step])
    for layer, own in zip(first, zip(*problems, strict=True), strict=True):
        warn_of(layer.name, next(filter(None, own), None))

    rules = list(dict.fromkeys([DEFAULT, *(layer._rule for layer in first)]))
    room = whole_number("max_bytes", max_bytes, least=1) - _PAGE_BYTES - len(html.escape(_rules_script(rules[1:])))
    data = page_data(backgrounds, history, problems, room)
    for described, layer in zip(data["layers"], first, strict=True):
        described["rule"] = rules.index(layer._rule)
    for note in data["notes"]:
        warnings.warn(f"{note} A larger max_bytes keeps more.", stacklevel=2)
    return Explorer(data, rules)
