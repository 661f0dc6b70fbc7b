"""Sizes that may be 0 at run time, which a Reshape reads as "keep the size of the input".

Inference takes a computed target at its word. A compile checks that on every run, and a file
cannot, so its types are corrected here: Reshape(x[B, 12, T], [12 * B, T]) gives [0, 12] for
B = T = 0, and its second size is therefore not known to be T.
"""

from loopwise.graph import Context, Dim, Node, Symbol, dims
from loopwise.rewrite.dead_code import with_nested


def allow_for_empty_sizes(node: Node) -> None:
    """Call on each node of a file in order, once it is inferred."""
    if node.attributes and node.subgraphs:
        if any(map(_doubtful_axes, with_nested(node))):
            for value in node.outputs:
                value.shape = value.shape and tuple(Symbol() for _ in value.shape)
                value.known = value.weights = None
        return
    if doubtful := _doubtful_axes(node):
        (result,) = node.outputs
        sizes = enumerate(result.shape or ())
        result.shape = tuple(Symbol() if axis in doubtful else size for axis, size in sizes)
    for value in node.outputs:
        for size in value.shape or ():
            # The run fails before a size turns negative, so one of `2 * T - 1` rules out T = 0.
            if isinstance(size, dims.Expr) and size.constant < 0 and len(size.terms) == 1:
                ((factors, scale),) = size.terms.items()
                lengths = (each for each in factors if isinstance(each, Symbol) and scale > 0)
                node.context.sizes.update(length - 1 for length in lengths)


def _zeros(context: Context, size: Dim) -> set[Dim]:
    """The factors of `size` that may be 0."""
    factors: tuple[Dim, ...] = (size,)
    if isinstance(size, dims.Expr) and not size.constant and len(size.terms) == 1:
        (factors,) = size.terms
    return {factor for factor in factors if not context.at_most(1, factor)}


def _doubtful_axes(node: Node) -> set[int]:
    """Where the target may hold a 0 that copies another size, and the node may still run."""
    if node.op_type != "Reshape" or not node.schema or node.get("allowzero"):
        return set()
    target, old, context = node.input(1).known, node.input(0).shape, node.context
    if target is None or context.assumptions is not None:
        return set()
    entries = target.reshape(-1).tolist()
    wanted = [_zeros(context, size) if size != -1 else set() for size in entries]
    computed = [axis for axis, size in enumerate(entries) if not isinstance(size, int)]
    if old is None:
        return {axis for axis in computed if wanted[axis]}
    given = [_zeros(context, size) for size in old]
    emptying = set().union(*given)

    def is_doubtful(axis: int) -> bool:
        own = given[axis]
        causes = wanted[axis] - own
        if not causes <= emptying:
            return True
        # The input is then empty, so the node fails unless another of the new sizes is 0.
        others = (pair for at, pair in enumerate(zip(wanted, given, strict=False)) if at != axis)
        return bool(causes) and any(new - own and kept - own for new, kept in others)

    return {axis for axis in computed if axis < len(old) and is_doubtful(axis)}
