"""Gives a module that samples its rule, and keeps that and its other settings in its state dict."""

import collections
import copy
import itertools
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from numbadcn.layers import _stored_settings as stored
from numbadcn.layers._stored_settings import ENTRY, Settings, rule_settings
from numbadcn.ops.declaration import Option
from numbadcn.sampling.rules import Borders, Interpolations, as_text, checked_rule

State = dict[str, Tensor]
Parameter: TypeAlias = Tensor | float | None  # the rule's, as a constructor takes it

_HELPER = "model.load_state_dict(numbadcn.torch.with_settings_of(model, state))"
_FROM_THE_CLASS = "activation", "axes", "norm_layer", "center_feature_scale"


@torch.fx.wrap
def first_given(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first


class Interpolating(nn.Module):
    """This is the base of modules that sample. It refuses weights that were stored with other settings.

    Its state dict has one more entry, `numbadcn_settings`, if any of its settings is unusual. The entry is a buffer,
    since loaders such as accelerate's expect a tensor of the module behind each key. It is written afresh for each
    state dict, so whatever happens to that buffer's values does no harm.

    Its `parameter` is the rule's: an `nn.Parameter`, which is learned, or else a buffer or `None`.
    """

    # A converted layer has run none of our constructors. TorchScript could not read a narrower annotation.
    interpolation: Any = "linear"
    border: Any = "zeros"
    _holds_parameter = False  # whether there is an attribute `parameter`, which an old pickle lacks too
    __jit_ignored_attributes__ = ["interpolation", "border"]  # noqa: RUF012 (it gets them as text)

    def _take_rule(self, interpolation: Interpolations, border: Borders, parameter: Parameter = None) -> None:
        rule = checked_rule(interpolation, border, self._count_axes())
        if parameter is not None:  # otherwise each call may give one
            rule.check_parameter(parameter)
        self.parameter = parameter
        self.interpolation = tuple(interpolation) if isinstance(interpolation, list) else interpolation
        self.border = tuple(border) if isinstance(border, list) else border

    def __setattr__(self, name: str, value: Option) -> None:
        """Keep a number that is assigned to the rule's `parameter` in a buffer, so that checkpoints hold it."""
        if name != "parameter" or isinstance(value, nn.Parameter):
            super().__setattr__(name, value)
        else:
            own = value if isinstance(value, Tensor | None) else self._as_buffer(value)
            (super().__setattr__ if hasattr(self, name) else self.register_buffer)(name, own)
        if name == "parameter":
            self._holds_parameter = True

    def _as_buffer(self, value: Option) -> Tensor:
        like = next(itertools.chain(self.parameters(), [torch.empty(0)]))
        try:
            return torch.tensor(value, dtype=torch.promote_types(like.dtype, torch.float32), device=like.device)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"parameter is {value!r:.80}; expected a number, a tensor or an nn.Parameter") from None

    def _parameter(self, given: Tensor | None) -> Tensor | None:
        """Return the rule's parameter for a call: the one that is `given` there, or else the module's own."""
        return first_given(given, self.parameter) if self._holds_parameter else given

    def _count_axes(self) -> int:
        return len(getattr(self, "kernel_size", "yx"))

    def _rule(self) -> tuple[str, str]:
        if torch.jit.is_scripting():
            return self._rule_text, "zeros"
        else:
            return self.interpolation, self.border

    def __prepare_scriptable__(self) -> nn.Module:
        """Store the rule as text, and the class's defaults on the instance, where TorchScript can see them."""
        if not self._holds_parameter:
            self.parameter = None
        self._rule_text = as_text(self.interpolation, self.border, self._count_axes()) or "linear"
        self.__dict__.update({name: getattr(self, name) for name in _FROM_THE_CLASS if hasattr(self, name)})
        return self

    def _settings(self) -> Settings:
        """Return what changes the result, beyond the weights."""
        rule = rule_settings(self.interpolation, self.border, self._count_axes())
        return rule | {"activation": getattr(self, "activation", None)}

    def _usual(self) -> Settings:
        """Return the settings that need no entry. One that is left out is stored only beside others."""
        return rule_settings("linear", "zeros", self._count_axes()) | {"activation": None}

    def _implied(self, state: State, prefix: str, has_metadata: bool) -> Settings:
        """Return what a state dict that records no settings still says about them.

        Other codebases have only the default rule. Our 0.2.0 had others, and wrote metadata without them.
        """
        return {} if has_metadata else rule_settings("linear", "zeros", self._count_axes())

    def _is_in(self, state: State, prefix: str) -> bool:
        """Return whether the state dict has weights that were trained under some settings."""
        return any(prefix + name in state for name, _ in self.named_parameters())

    def _entry(self, like: Tensor | None = None) -> Tensor | None:
        own = self._settings()
        if all(own[name] == value for name, value in self._usual().items()):
            return None
        like = next(itertools.chain(self.parameters(), self.buffers())) if like is None else like
        bits = torch.tensor(stored.as_bits(own), dtype=like.dtype if like.is_floating_point() else None, device="cpu")
        return bits.to(like.device, non_blocking=True)

    def _record(self) -> None:
        """Make or drop the buffer. A constructor calls this once it has taken the settings."""
        self._is_recorded = True
        self._buffers.pop(ENTRY, None)
        if (entry := self._entry()) is not None:
            self.register_buffer(ENTRY, entry)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if "_is_recorded" not in state:
            self._record()

    def _save_to_state_dict(self, state: State, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        held, entry = state.pop(prefix + ENTRY, None), self._entry(self._buffers.get(ENTRY))
        if entry is not None:  # tracers ask with `keep_vars`, and know a tensor by its identity
            state[prefix + ENTRY] = held if keep_vars and held is not None and _are_equal(held, entry) else entry
        if (metadata := getattr(state, "_metadata", {}).get(prefix[:-1])) is not None:
            own = self._settings()
            metadata[ENTRY] = stored.as_text({name: own[name] for name in own if name not in ("stride", "padding")})

    def _check_settings(self, state: State, prefix: str, metadata: Mapping[str, object]) -> None:
        """Raise an error if the stored settings differ from the module's. Some loaders only log listed errors."""
        entry, layer = state.pop(prefix + ENTRY, None), f"layer {prefix[:-1]!r}" if prefix else "the layer"
        if entry is not None and not entry.is_meta:
            try:
                found, said = stored.from_bits(entry.detach().cpu().double().numpy()), "was stored with"
            except ValueError as error:
                raise RuntimeError(f"{prefix}{ENTRY}: {error}; to load the weights alone, call {_HELPER}") from None
        elif not self._is_in(state, prefix):
            return
        elif found := stored.from_metadata(metadata):
            said = "was stored with"
        else:
            found, said = self._implied(state, prefix, "version" in metadata), "has no stored settings, which implies"
        found = {name: value for name, value in found.items() if (name, value) != ("activation", None)}
        if differing := stored.differences(found, self._settings()):
            raise RuntimeError(
                f"in the checkpoint, {layer} {said} {differing[0]}, but here it has {differing[1]}; expected it to be "
                f"made with {differing[0]}. To keep it as it is made, on purpose or for weights that numbadcn 0.2.0 "
                f"or earlier stored, call {_HELPER}"
            )

    def _load_from_state_dict(self, state: State, prefix: str, metadata: dict[str, object], *rest: list[str]) -> None:
        self._check_settings(state, prefix, metadata)
        self._adapt_keys(state, prefix, errors=rest[-1])
        if (held := self._buffers.get(ENTRY)) is not None:
            loaded = (state[prefix + name] for name, _ in self.named_parameters() if prefix + name in state)
            entry = self._entry(next(loaded, held) if metadata.get("assign_to_params_buffers") else held)
            state[prefix + ENTRY] = entry if entry is not None and entry.shape == held.shape else held.clone()
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _adapt_keys(self, state: State, prefix: str, errors: list[str]) -> None:
        """Change another codebase's keys into the module's own."""


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return type(first) is not Tensor or first.is_meta or torch.equal(first, second)


def with_settings_of(model: nn.Module, state: Mapping[str, Tensor]) -> State:
    """Return a copy of the state dict `state` that has the settings of `model`'s layers in place of its own.

    Use it to load weights into a layer with another rule, mask scale or dilation on purpose; or for a plain dict or
    safetensors file from numbadcn 0.2.0 or earlier, which holds no settings. The tensors are shared, not copied.

    Examples:
        >>> state, model = nd.torch.DCN(4, 4, 3).state_dict(), nd.torch.DCN(4, 4, 3, interpolation="cubic")
        >>> model.load_state_dict(nd.torch.with_settings_of(model, state))
        <All keys matched successfully>
    """
    own = model.state_dict()
    result = collections.OrderedDict((key, each) for key, each in state.items() if not key.endswith(ENTRY))
    result.update((key, each) for key, each in own.items() if key.endswith(ENTRY))
    notes = vars(result)["_metadata"] = copy.deepcopy(getattr(state, "_metadata", collections.OrderedDict()))
    for name, metadata in own._metadata.items():
        if ENTRY in metadata:
            notes.setdefault(name, {})[ENTRY] = metadata[ENTRY]
    return result
