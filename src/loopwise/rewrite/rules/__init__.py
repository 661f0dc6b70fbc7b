"""The built-in rules, in files by subject. For one root, they are tried in this order."""

from types import ModuleType

from loopwise.rewrite.rule import Rule
from loopwise.rewrite.rules import (
    arithmetic,
    attention,
    convolutions,
    layout,
    linear,
    no_ops,
    recognition,
    slicing,
)


def _rules_of(*modules: ModuleType) -> tuple[Rule, ...]:
    return tuple(x for module in modules for x in vars(module).values() if isinstance(x, Rule))


BUILT_IN = _rules_of(no_ops, layout, slicing, recognition, arithmetic, linear)
NATIVE_ONLY = _rules_of(attention, convolutions)  # They would make a file worse.
