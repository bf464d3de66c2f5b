"""Asks whether offsets matter: by changing them as a model runs, and by a table of standard changes."""

import contextlib
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TextIO

from tqdm import tqdm

from numbadcn.core.arrays import Native
from numbadcn.viz._models.recording import Chosen, Module
from numbadcn.viz._tables import Table

Edit = Callable[[str, Native, Native], tuple[Native, Native]]

_ALL = "all layers"
_STANDARD = "zeroed", "averaged", "rounded", "another image", "no mask"


def _without_axes(edit: Edit) -> Callable[..., object]:
    """Return a user's edit as an `Editor` calls it, which also gives the axes along which outputs lie."""
    return lambda name, offset, mask, axes: edit(name, offset, mask)


@contextlib.contextmanager
def intervene(model: Module, edit: Edit, layers: Chosen = None) -> Iterator[Module]:
    """Make each sampling call of `model`, inside the block, use `edit(name, offset, mask)` for its offset and mask.

    Gradients pass through the edit, also if the model uses checkpoints and `backward` comes after the block.
    Afterwards the model is as it was.

    Args:
        edit: Gets copies, and a mask of `None` where there is none. Giving `None` back removes the mask.
        layers: Modules' names, in which * matches anything, for every call inside them; or a test of (name, module).

    Examples:
        >>> model, images = torch.nn.Sequential(nd.torch.DCN(3, 8, 3)), torch.rand(1, 3, 9, 9)
        >>> with nd.viz.intervene(model, lambda name, offset, mask: (offset + 1, mask)):
        ...     moved = model(images)
        >>> torch.allclose(moved[..., :-1, :-1], model(images)[..., 1:, 1:], atol=1e-5)
        True
    """
    from numbadcn.viz._models.editor import Editor

    if not callable(edit):
        raise TypeError(f"edit is a {type(edit).__name__}; expected a function of (name, offset, mask)")
    editor = Editor(model, _without_axes(edit), layers)
    with editor.attached():
        yield model
    if not editor.has_edited:
        warnings.warn("intervene changed nothing: no chosen module made a sampling call in the block", stacklevel=3)


class Ablation(Table, Mapping[str, dict[str, float]]):
    """Holds the scores of `ablate` as `table[layer][edit]`, with NaN where an edit does not apply.

    The last row is "all layers", and `baseline` is the score with no edit. It shows itself as a table.
    """

    def __init__(self, baseline: float, rows: dict[str, dict[str, float]]) -> None:
        self.baseline, self._rows = baseline, rows

    def __getitem__(self, layer: str) -> dict[str, float]:
        return self._rows[layer]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def _cells(self) -> list[list[str]]:
        rows = [["layer", "unchanged", *self[_ALL]]]
        for name, scores in self.items():
            figures = ("n/a" if math.isnan(each) else f"{each:.4g}" for each in (self.baseline, *scores.values()))
            rows.append([name, *figures])
        return rows


class _StandardEdits:
    """Remembers each layer's last offsets, which stand in for another image's in a batch of one."""

    def __init__(self) -> None:
        self.last: dict[str, Native] = {}
        self.masked: set[str] = set()
        self.with_others: set[str] = set()

    def note(self, name: str, offset: Native, mask: Native, axes: Sequence[int]) -> tuple[Native, Native]:
        if len(offset) > 1 or (name in self.last and not self.last[name].equal(offset)):
            self.with_others.add(name)
        self.last[name] = offset.detach() if offset.numel() or name not in self.last else self.last[name]
        self.masked |= {name} if mask is not None else set()
        return offset, mask

    def applies(self, edit: str, names: Iterable[str]) -> bool:
        suited = {"no mask": self.masked, "another image": self.with_others}.get(edit, set(self.last))
        return not suited.isdisjoint(names)

    def named(self, edit: str) -> Callable[..., tuple[Native, Native]]:
        last = dict(self.last)

        def another(name: str, offset: Native, axes: Sequence[int]) -> Native:
            if len(offset) > 1 or not offset.numel():
                return offset.roll(1, 0)
            other, last[name] = last.setdefault(name, offset)[-1:], offset
            for axis in axes:  # stretched to this image's size
                side, own = other.shape[axis], offset.shape[axis]
                other = other[(slice(None),) * axis + ([(2 * at + 1) * side // (2 * own) for at in range(own)],)]
            return other if other.shape == offset.shape else offset

        return {
            "zeroed": lambda name, offset, mask, axes: (0, mask),
            "averaged": lambda name, offset, mask, axes: (offset.mean((0, *axes), keepdim=True), mask),
            "rounded": lambda name, offset, mask, axes: (offset.round(), mask),
            "another image": lambda name, offset, mask, axes: (another(name, offset, axes), mask),
            "no mask": lambda name, offset, mask, axes: (offset, None),
        }[edit]


def _checked_edits(edits: Iterable[str] | Mapping[str, Edit | None]) -> dict[str, Edit | None]:
    """Return each column's function, or `None` for a standard edit."""
    chosen = dict(edits) if isinstance(edits, Mapping) else dict.fromkeys([edits] if isinstance(edits, str) else edits)
    for name, edit in chosen.items():
        if not (callable(edit) or (edit is None and name in _STANDARD)):
            raise ValueError(f"edits has {name!r}; expected some of {_STANDARD}, or a dict of functions")
    return {str(name): edit for name, edit in chosen.items()}


def ablate(
    model: Module,
    score: Callable[[Module], Native],
    layers: Chosen = None,
    *,
    edits: Iterable[str] | Mapping[str, Edit | None] = _STANDARD,
    by_layer: bool = True,
    progress: bool | TextIO = True,
) -> Ablation:
    """Return a table of `score(model)` under each edit, of each layer alone and of all layers together.

    The model runs in eval mode without gradients, and is left as it was.

    Args:
        score: Runs the model and gives a number, such as an accuracy.
        layers: As in `intervene`.
        edits: Some of "zeroed"; "averaged", each tap's mean over a batch's outputs; "rounded"; "another image", the
            item before, or in batches of one the batch before; and "no mask". Or a dict of `intervene`'s functions.
        by_layer: Without it, only all together, which takes one score for each edit.
        progress: Shows a bar on stderr, or on this file.

    Examples:
        >>> model, images = torch.nn.Sequential(nd.torch.DCN(3, 8, 3)), torch.rand(2, 3, 9, 9)
        >>> table = nd.viz.ablate(model, lambda model: model(images).mean(), progress=False)
        >>> table["0"]["zeroed"] == table.baseline  # as an untrained layer has no offsets
        True
    """
    from numbadcn.viz._models.editor import Editor

    if not callable(score):
        raise TypeError(f"score is a {type(score).__name__}; expected a function of the model")
    chosen, standard = _checked_edits(edits), _StandardEdits()
    watcher = Editor(model, standard.note, layers)
    file = sys.stderr if isinstance(progress, bool) else progress
    with tqdm(total=1, desc="ablate", unit="score", file=file, disable=not progress, ncols=80) as bar:
        baseline, names = watcher.scored(score), tuple(standard.last)
        if not names:
            raise ValueError(f"score made no sampling call in the chosen layers of the model ({type(model).__name__})")
        rows = {name: (name,) for name in names if by_layer} | {_ALL: names}
        pairs = itertools.product(dict.fromkeys(rows.values()), chosen)
        cases = [(own, edit) for own, edit in pairs if chosen[edit] or standard.applies(edit, own)]
        bar.total, scores = 1 + len(cases), {}
        bar.update()
        for own, name in cases:
            edit = _without_axes(given) if (given := chosen[name]) else standard.named(name)
            scores[own, name] = Editor(model, edit, lambda name, _: name in own).scored(score)  # noqa: B023
            bar.update()
    table = {row: {edit: scores.get((own, edit), math.nan) for edit in chosen} for row, own in rows.items()}
    return Ablation(baseline, table)
