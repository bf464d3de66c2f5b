"""Makes the interactive view, which is one HTML page that holds its own script and data."""

import html
import json
import os
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import cast

from numbadcn import layers as inference
from numbadcn.core.arrays import Native
from numbadcn.core.files import replacing
from numbadcn.core.geometry import PerAxis, whole_number
from numbadcn.sampling.corners import neighbours_graph
from numbadcn.sampling.rules import DEFAULT, Rule
from numbadcn.sampling.source import as_javascript
from numbadcn.viz._backgrounds import RECORDED, Gallery, Recorded
from numbadcn.viz._layer import AnyLayer, Layer, Layers, chain
from numbadcn.viz._models.recording import Inputs, Module, record, spread
from numbadcn.viz._page_data import Field, Json, page_data
from numbadcn.viz._paths import with_passages
from numbadcn.viz._pictures import Picture
from numbadcn.viz._summary import problem_of, warn_of

_PAGE_BYTES = 75_000  # the page without its data, as escaped in a notebook, with room to spare

# It shows only where the frame before it has been taken out.
_HINT = (
    "<style>iframe ~ .numbadcn-hint { display: none }</style>"
    '<p class="numbadcn-hint">The explorer is hidden until this notebook is trusted. Run this cell, '
    "or run <code>jupyter trust NOTEBOOK.ipynb</code> and open it again.</p>"
)


def _rules_script(rules: Sequence[Rule]) -> str:
    pairs = (f"[{', '.join(as_javascript(neighbours_graph(rule, axis)) for axis in (1, 2))}]" for rule in rules)
    return f"const rules = [{', '.join(pairs)}];"


class Explorer:
    """This is the page that `explore` returns. It shows itself in Jupyter, and `notes` say how its data was thinned."""

    def __init__(self, data: Json, rules: Sequence[Rule] = (DEFAULT,)) -> None:
        self.notes: list[str] = data["notes"]
        files = resources.files("numbadcn.viz") / "page"
        page, style, *scripts = (
            (files / name).read_text("utf-8")
            for name in ("page.html", "page.css", "model.js", "brushes.js", "draw.js", "panel.js", "controls.js")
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
        frame = (
            'sandbox="allow-scripts allow-downloads" title="numbadcn explorer" style="width:100%;height:660px;border:0"'
        )
        return f'<div><iframe {frame} srcdoc="{html.escape(self._page)}"></iframe>{_HINT}</div>'


def _outline(layers: list[AnyLayer]) -> list[object]:
    return [
        (each.offset.shape, each._window if isinstance(each, Layer) else each.sizes, each._rule, each.mask is None)
        for each in layers
    ]


def _fields(
    model: Module, inputs: Inputs, layers: list[AnyLayer], wanted: Iterable[tuple[str, PerAxis]]
) -> list[Field]:
    found, names = [], [layer.name for layer in layers]
    for name, pixel in wanted:
        from numbadcn.viz._models.gradient import field_of

        if name not in names:
            raise ValueError(
                f"receptive_fields has {name!r}; expected the name of a sampling layer, such as {names[:5]}"
            )
        layer = layers[names.index(name)]
        (output,) = layer._checked_outputs(pixel, 0).tolist()
        picture = layer._backdrop.numbers[0] if layer._backdrop and not layer._backdrop.own else 0
        found.append(Field(name, output, field_of(model, inputs, layer, pixel, picture=picture)))
    return found


def explore(
    source: "Picture | Module | inference.Layer",
    layers: Layers | Native = None,
    /,
    *more_inputs: object,
    steps: Sequence[Layers] | Mapping[Hashable, Layers] | None = None,
    image: Picture | None = None,
    max_bytes: int = 10_000_000,
    receptive_fields: Iterable[tuple[str, PerAxis]] = (),
    **named_inputs: object,
) -> Explorer:
    """Look around a network's offsets: hover, pin, switch layer, group and item, trace, and slide over steps.

        explore(image, layers)          one `Layer` or `Queries`, or several in the order that they run
        explore(image, steps=history)   such layers for each training step; a dict's keys label them
        explore(model, *inputs)         what `record` finds, each layer over the image that it saw

    Args:
        source: An image, as in `plot_taps`, or a model.
        layers: Beside an image, the layers to show. Beside a model, its first input, or a tuple or dict of them all.
        more_inputs: The model's other positional inputs.
        steps: The layers of each training step, in place of `layers`. `record` gives one step.
        image: Beside a model, pictures that stand for its images, which may be normalised or small.
        max_bytes: If the page would be larger than this, offsets are rounded and then thinned, with a warning.
        receptive_fields: Beside a model, pairs of a layer's name and a pixel. Each is pinned, and shows its receptive
            field under its trace.
        named_inputs: The model's keyword inputs.

    Examples:
        >>> layer = nd.viz.Layer(nd.viz.fields.swirl((56, 56), 3, padding=1), kernel_size=3, padding=1)
        >>> _ = nd.viz.explore(nd.viz.read_image(), [layer, layer]).save("explorer.html")
    """
    fields: list[Field] = []
    shown = cast(Picture | Recorded, source)
    if hasattr(source, "named_modules") or isinstance(source, inference.Layer):
        if (layers is None and not named_inputs) or steps is not None:
            raise TypeError("explore(model, input) needs the model's input and takes no steps; see viz.record")
        model, args, kwargs = source, (layers, *more_inputs) if more_inputs or layers is not None else (), named_inputs
        if len(args) == 1 and not kwargs:
            args, kwargs = spread(model, layers)
        shown, layers = RECORDED if image is None else image, record(model, *args, **kwargs)
        fields = _fields(model, (args, kwargs), layers, receptive_fields)
    elif image is not None:
        raise TypeError("image is given twice; expected image= only beside a model")
    elif more_inputs or named_inputs or receptive_fields:
        extra = next(iter(named_inputs), "a third argument" if more_inputs else "receptive_fields")
        raise TypeError(f"explore got {extra}; expected that only beside a model")
    if (layers is None) == (steps is None):
        raise TypeError("explore expects either layers or steps=, and not both")

    labelled = steps if isinstance(steps, Mapping) else dict(enumerate([layers] if steps is None else steps))
    if not labelled:
        raise ValueError("steps is empty; expected at least one")
    listed = {str(label): chain(step) for label, step in labelled.items()}
    first = next(iter(listed.values()))
    gallery = Gallery(shown, len(first[0].offset))
    history = {label: with_passages(chain(step, gallery.size)) for label, step in listed.items()}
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
    data = page_data(gallery, history, problems, fields, room)
    for described, layer in zip(data["layers"], first, strict=True):
        described["rule"] = rules.index(layer._rule)
    for note in data["notes"]:
        warnings.warn(f"{note} A larger max_bytes keeps more.", stacklevel=2)
    return Explorer(data, rules)
