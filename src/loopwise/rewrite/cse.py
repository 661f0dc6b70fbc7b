"""Common-subgraph elimination. Readers move to the surviving twin, so whole subgraphs collapse.

a = Add(x, y);  b = Add(y, x);  z = Mul(Exp(a), Exp(b))    =>    e = Exp(Add(x, y));  z = Mul(e, e)
"""

import hashlib
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from loopwise.frontends.onnx.tensors import is_sparse
from loopwise.graph import Editor, Graph, Node, Value, Weights
from loopwise.ops import definition
from loopwise.rewrite.dead_code import is_preserved, remove_unread, with_nested
from loopwise.runtime.mapping import release_sources

_RANDOM = frozenset(
    {"Bernoulli", "Dropout", "Multinomial"}
    | {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}
)
_SAMPLE = 256  # Elements that tell most large constants apart, so that few need a digest.


def is_pure(node: Node) -> bool:
    """Whether the standard says that the results depend on the operands alone."""
    for each in with_nested(node):
        facts = definition(each)
        if each.schema is None or not (facts.pure if facts else each.op_type not in _RANDOM):
            return False
    return True


class Merger:
    """Remembers the nodes and constants of one graph, and merges each newcomer with its twin.

    With `by_content`, shape arithmetic is compared by its symbolic result, not by its operators.
    """

    def __init__(self, graph: Graph, by_content: bool = False) -> None:
        self.graph = graph
        self.by_content = by_content
        self.nodes: dict[Hashable, Node] = {}
        self.constants: dict[Hashable, Value] = {}
        self.survivors: dict[Value, Value] = {value: value for value in graph.captures}
        self.contested: set[Hashable] = set()

    def merge(self, editor: Editor, node: Node) -> bool:
        """Returns whether `node` is gone."""
        for slot, value in enumerate(node.inputs):
            if value and value.weights and not value.producer:
                editor.set_input(node, slot, self._survivor(value, value.weights))
        if not is_pure(node) or is_preserved(node):
            return False
        key = self._key(node)
        twin = self.nodes.setdefault(key, node)
        if twin is node:
            return False
        if twin not in self.graph.members or self._key(twin) != key:
            self.nodes[key] = node
            return False
        keep, drop = (twin, node) if twin.rank <= node.rank else (node, twin)
        self.nodes[key] = keep
        for old, new in zip(drop.outputs, keep.outputs, strict=True):
            editor.replace(old, new)
        remove_unread(editor, [drop])
        return drop is node

    def _survivor(self, value: Value, weights: Weights) -> Value:
        if value not in self.survivors:
            is_fixed = value.name in self.graph.context.preserve or is_sparse(weights)
            self.survivors[value] = value if is_fixed else self._intern(value, weights)
        survivor = self.survivors[value]
        return survivor if survivor.weights else value  # Unread weights are released.

    def _intern(self, value: Value, weights: Weights) -> Value:
        """Ever dearer keys are tried, so most large constants are never read, and few in full."""
        if math.prod(weights.shape) <= _SAMPLE:
            return self.constants.setdefault(_weights_key(weights), value)
        for key_of, finer_key_of in ((_type_key, _sample_key), (_sample_key, _weights_key)):
            key = key_of(weights)
            first = self.constants.setdefault(key, value)
            if first is value:
                return value
            if key not in self.contested and first.weights:
                self.contested.add(key)
                self.constants.setdefault(finer_key_of(first.weights), first)
        return self.constants.setdefault(_weights_key(weights), value)

    def _key(self, node: Node) -> Hashable:
        if self.by_content and len(node.outputs) == 1:
            result = node.outputs[0]
            if result.known is not None and result.dtype is not None and result.dtype.kind == "i":
                return result.dtype, result.shape, tuple(result.known.flat)
        return _node_key(node, [id(value) if value else 0 for value in node.inputs])


def merge_captures(node: Node) -> None:
    """Where a node captures one value twice, make its subgraphs read the first capture."""
    firsts: dict[Value, int] = {}
    for position, value in enumerate(node.captures):
        first = firsts.setdefault(value, position)
        for subgraph in node.subgraphs if first != position else ():
            Editor(subgraph).replace(subgraph.captures[position], subgraph.captures[first])


def _node_key(node: Node, inputs: list[int]) -> Hashable:
    facts = definition(node)
    if facts and facts.commutative:
        inputs.sort()
    while inputs and not inputs[-1]:
        inputs.pop()
    defaults = node.schema.defaults if node.schema else {}
    attributes = []
    for name in sorted(node.attributes):
        content = _attribute_key(node.attributes[name])
        if name not in defaults or content != _attribute_key(defaults[name]):
            attributes.append((name, content))
    return node.op_type, len(node.outputs), node.captured, tuple(inputs), tuple(attributes)


def _attribute_key(content: Any) -> Any:
    if isinstance(content, float):
        return (content.hex(),)  # Tells the zeros apart, and makes NaN equal itself.
    if isinstance(content, tuple):
        return tuple(map(_attribute_key, content))
    if isinstance(content, Weights):
        return _weights_key(content)
    return _graph_key(content) if isinstance(content, Graph) else content


def _type_key(weights: Weights) -> Hashable:
    return "type", weights.dtype, weights.shape


def _sample_key(weights: Weights) -> Hashable:
    array = weights.array
    sample = b"" if array.dtype.hasobject else array.flat[:: array.size // _SAMPLE].tobytes()
    release_sources()  # Each element that is read maps many pages.
    return "sample", array.dtype, array.shape, sample


def _weights_key(weights: Weights) -> Hashable:
    if is_sparse(weights):
        return weights
    array = weights.array
    if array.dtype.hasobject:
        return array.shape, tuple(array.flat)
    if array.size <= _SAMPLE:
        return array.dtype, array.shape, array.tobytes()
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.dtype, array.shape, "digest", hashlib.sha256(data.data).digest()


def _graph_key(graph: Graph) -> Hashable:
    """Equal for bodies that differ only in names."""
    numbers = {value: number for number, value in enumerate(graph.inputs + graph.captures, 1)}
    parts: list[Hashable] = [len(graph.inputs)]
    for node in (*graph.nodes(), graph.sink):
        for value in node.inputs:
            if value and value.weights and value not in numbers:
                numbers[value] = len(numbers) + 1
                parts.append(_weights_key(value.weights))
        parts.append(_node_key(node, [numbers[value] if value else 0 for value in node.inputs]))
        for value in node.outputs:
            numbers[value] = len(numbers) + 1
    return tuple(parts)
