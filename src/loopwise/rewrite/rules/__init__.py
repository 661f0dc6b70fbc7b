"""The built-in rules, in files by subject. For one root, they are tried in this order."""

from loopwise.rewrite.rule import Rule
from loopwise.rewrite.rules import arithmetic, layout, linear, no_ops, recognition, slicing

BUILT_IN = tuple(
    each
    for module in (no_ops, layout, slicing, recognition, arithmetic, linear)
    for each in vars(module).values()
    if isinstance(each, Rule)
)
