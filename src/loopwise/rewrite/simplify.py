"""The passes from graph to smaller graph, in order."""

from collections import Counter
from collections.abc import Callable, Iterable

from loopwise.graph import Editor, Graph, Node
from loopwise.ops.inference import nested_sizes
from loopwise.options import Options
from loopwise.rewrite.cse import Merger, merge_captures
from loopwise.rewrite.dead_code import drop_unread_captures, remove_dead_code, remove_unread
from loopwise.rewrite.folding import FILE_GROWTH, fold_constants, fold_node, infer
from loopwise.rewrite.rule import Rewriter, Rule, RuleIndex
from loopwise.rewrite.rules import BUILT_IN, NATIVE_ONLY
from loopwise.rewrite.shape_arithmetic import rebuild_shape_arithmetic

# What `skip` accepts.
PASS_NAMES = (
    "fold",
    "cse",
    "dce",
    "shape_arithmetic",
    *(each.name for each in BUILT_IN + NATIVE_ONLY),
)


def simplify(
    graph: Graph,
    options: Options,
    *,
    native: bool = False,
    growth: int = FILE_GROWTH,
    rules: Iterable[Rule] = (),
    progress: Callable[[str], None] = lambda _: None,
) -> Counter[str]:
    """Infer and simplify `graph` in place. Returns how often each rule applied.

    `native` leaves out what only makes a file smaller or its nodes fewer, and adds what helps
    only native code. `growth` is how many bytes one fold may add. `rules` run together with the
    built-in ones.
    """
    progress("Folding constants")
    if options.runs("dce"):
        remove_dead_code(graph, keep_custom=not native)  # Dead readers make weights look tied.
    if options.runs("fold"):
        fold_constants(graph, growth, for_file=not native)
    else:
        for node in graph.nodes():
            infer(node, for_file=not native)
    if options.runs("dce"):
        remove_dead_code(graph, keep_custom=not native)

    progress("Merging and rewriting")
    chosen = [*rules, *(each for each in BUILT_IN if each.native or not native)]
    chosen += NATIVE_ONLY if native else ()
    index = RuleIndex(each for each in chosen if options.runs(each.name))
    applied = _rewrite(graph, options, index, native, growth)
    if options.runs("dce"):
        remove_dead_code(graph, keep_custom=not native)
    return applied


def _rewrite(
    graph: Graph, options: Options, index: RuleIndex, native: bool, growth: int
) -> Counter[str]:
    applied: Counter[str] = Counter()
    rebuilds = not native and options.runs("shape_arithmetic")
    merger = Merger(graph, by_content=rebuilds) if options.runs("cse") else None

    def tidy(editor: Editor, node: Node) -> bool:
        if options.runs("fold") and fold_node(editor, node, growth, not native):
            remove_unread(editor, node.predecessors())
            return True
        return merger is not None and merger.merge(editor, node)

    editor = Editor(graph)
    for node in graph.nodes():
        if node not in graph.members:
            continue
        if node.attributes and node.subgraphs:
            if merger:
                merge_captures(node)
            for subgraph in node.subgraphs:
                if subgraph.fault is None:
                    with nested_sizes(graph):
                        applied += _rewrite(subgraph, options, index, native, growth)
            drop_unread_captures(editor, node)
        if merger:
            merger.merge(editor, node)
    applied += Rewriter(graph, index, tidy).run()
    # A tensor that was measured may now be left with one reader, which lets more rules apply.
    if rebuilds and rebuild_shape_arithmetic(graph):
        applied["shape_arithmetic"] += 1
        applied += Rewriter(graph, index, tidy).run()
    return applied
