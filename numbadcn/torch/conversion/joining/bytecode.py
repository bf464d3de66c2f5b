"""Finds, in a function's bytecode, the things that running it on symbols would not bring to light."""

import dis
from types import CodeType

from numbadcn.torch.conversion.joining.facts import Untraceable
from numbadcn.torch.conversion.rebinding import codes_in

# Stores outside the function's own variables, handlers of exceptions and `with` blocks, and `match`.
_HIDDEN = "STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "PUSH_EXC_INFO", "MATCH_"
_LOADS, _STORES = ("LOAD_FAST", "LOAD_DEREF"), ("STORE_FAST", "STORE_DEREF")


def _names(step: dis.Instruction) -> tuple[str, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _is_given(before: list[dis.Instruction], assigned: set[str]) -> bool:
    """Return whether some instructions end by loading an argument, or an attribute of `self`."""
    *_, earlier, last = before
    if last.is_jump_target:
        return False
    if last.opname == "LOAD_ATTR":
        return earlier.opname.startswith(_LOADS) and _names(earlier)[-1] == "self" and "self" not in assigned
    return last.opname.startswith(_LOADS) and _names(last)[-1] not in assigned


def check_traceable(code: CodeType) -> None:
    """Raise `Untraceable` if a function or one inside it could act in a way that its symbols do not see.

    No object can tell that it is the operand of `is`. So that is allowed only on what is known before the call.
    """
    bodies = [[step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"] for each in codes_in(code)]
    assigned = {name for steps in bodies for step in steps if step.opname.startswith(_STORES) for name in _names(step)}
    if not assigned.isdisjoint(code.co_freevars):
        raise Untraceable("it assigns to a nonlocal")
    for steps in bodies:
        for place, step in enumerate(steps):
            if step.opname.startswith(_HIDDEN) or (step.opcode in dis.hasname and step.argval == "__class__"):
                raise Untraceable(f"it has a {step.opname}")
            if step.opname == "IS_OP":
                is_known = steps[place - 1].opname == "LOAD_CONST" and _is_given(steps[: place - 1], assigned)
            else:
                is_known = not step.opname.endswith("_NONE") or _is_given(steps[:place], assigned)
            if (step.opname == "IS_OP" and step.is_jump_target) or not is_known:
                raise Untraceable("it tests the identity of something that it has computed")
