"""The primitive "nibble": four bits of each word, which hold a signed number, as float32."""

from loopwise.codegen.instructions import Instructions, Register, literals
from loopwise.graph.types import FLOAT32
from loopwise.targets.target import Target

_VALUES = (*range(8), *range(-8, 0))


def nibble(
    code: Instructions, target: Target, word: Register, below: Register, above: Register
) -> Register:
    if target.nibble_lookup and word.lanes == len(_VALUES):
        table = literals(_VALUES, FLOAT32)
        return code.call(target.nibble_lookup, table, [table, code.binary("lshr", word, below)])
    raised = code.binary("shl", word, above)
    return code.cast(code.binary("ashr", raised, code.like(word, 28)), FLOAT32)
