"""Parses an nnet3 file into the layers that its output needs."""

import re
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from loopwise.errors import ModelError, UnsupportedError, quoted
from loopwise.frontends.kaldi.columns import columns
from loopwise.frontends.kaldi.components import READERS, Component
from loopwise.frontends.kaldi.descriptors import (
    Compound,
    Descriptor,
    Filler,
    Read,
    moved,
    parse_descriptor,
    reads,
)
from loopwise.frontends.kaldi.scanner import LARGEST_DIM, CorruptError, Fields, Scanner

_KEY = re.compile(r"\s([\w-]+)=")
_NODE_KINDS = ("input-node", "component-node", "dim-range-node", "output-node")


class Layer(NamedTuple):
    """A node. An input has no component; any other applies one to `source`, frame by frame."""

    dim: int
    component: Component | None = None
    source: Descriptor = Compound("Append", ())


class _Line(NamedTuple):
    kind: str
    name: str
    settings: dict[str, str]
    offset: int

    def fail(self, problem: str) -> NoReturn:
        raise CorruptError(self.offset, f'the node "{self.name}" {problem}')

    def text(self, key: str) -> str:
        return self.settings.get(key) or self.fail(f'lacks "{key}="')

    def size(self, key: str, lowest: int = 1) -> int:
        text = self.text(key)
        if not re.fullmatch(r"[0-9]{1,9}", text) or not lowest <= int(text) <= LARGEST_DIM:
            self.fail(f'has "{key}={text}", which must be from {lowest} to {LARGEST_DIM}')
        return int(text)


def parse_network(data: bytes) -> dict[str, Layer]:
    scanner = Scanner(data)
    start = scanner.at
    has_transitions = scanner.word("<Nnet3>") == "<TransitionModel>"
    if has_transitions:
        scanner.skip_object("TransitionModel")
        start = scanner.at
    scanner.at = start
    if scanner.word("<Nnet3>") in ("<Nnet>", "<DIMENSION>"):
        raise UnsupportedError("it is a GMM, nnet1 or nnet2 model.\n  Only nnet3 models are read.")
    scanner.at = start
    scanner.tag("Nnet3")
    lines = _read_lines(scanner)
    components = _read_components(scanner)
    scanner.tag("/Nnet3")
    if has_transitions:
        for tag in ("LeftContext", "RightContext", "Priors"):
            scanner.field(tag)
    return _needed_layers(lines, components)


def _read_lines(scanner: Scanner) -> dict[str, _Line]:
    lines: dict[str, _Line] = {}
    while True:
        start = scanner.at
        text = scanner.until(b"\n", "the rest of the list of nodes").decode("latin-1").strip()
        if not text and lines:
            return lines
        if text:
            kind, *rest = map(str.strip, _KEY.split(text))
            settings = dict(zip(rest[::2], rest[1::2], strict=True))
            if kind not in _NODE_KINDS or "name" not in settings:
                scanner.at = start
                scanner.fail("a node")
            line = _Line(kind, settings["name"], settings, start)
            if lines.setdefault(line.name, line) is not line:
                line.fail("is defined twice")


def _read_components(scanner: Scanner) -> dict[str, tuple[str, Fields]]:
    components = {}
    for _ in range(scanner.field("NumComponents").size("NumComponents", lowest=0)):
        scanner.tag("ComponentName")
        name, kind = scanner.word("a component's name"), scanner.tag()
        owner = f'the {kind} "{name}"'
        if kind in READERS:
            components[name] = kind, scanner.fields(kind, owner)
        else:  # It does no harm in a branch that only training uses.
            components[name] = kind, Fields(owner, scanner.at, {})
            scanner.skip_object(kind)
    return components


def _needed_layers(
    lines: Mapping[str, _Line], components: Mapping[str, tuple[str, Fields]]
) -> dict[str, Layer]:
    for name, kind in (("input", "input-node"), ("output", "output-node")):
        if (known := [n for n, line in lines.items() if line.kind == kind]).count(name) == 0:
            raise ModelError(
                f'it has no {kind} "{name}", but {quoted(known)}.\n  '
                "Rename one with the --edits option of nnet3-copy."
            )
    layers: dict[str, Layer] = {}
    pending = ["output", "input", *({"ivector"} & lines.keys())]
    while pending:
        if (line := lines[pending.pop()]).name not in layers:
            layers[line.name] = _layer(line, components)
            for read in reads(layers[line.name].source):
                if read.node not in lines or lines[read.node].kind == "output-node":
                    line.fail(f'reads "{read.node}", which is no node that can be read')
                pending.append(read.node)
    for name, layer in layers.items():
        found = _dim_of(layer.source, layers, lines[name])
        if found > LARGEST_DIM:
            lines[name].fail(f"reads {found} values, which is more than {LARGEST_DIM}")
        if lines[name].kind == "output-node" or layer.component is None:
            continue
        needed = layer.component.input_dim * len(layer.component.taps)
        if found < needed or (found > needed and lines[name].kind == "component-node"):
            lines[name].fail(f"reads {found} values, but needs {needed}")
    return {name: layers[name] for name in lines if name in layers}


def _layer(line: _Line, components: Mapping[str, tuple[str, Fields]]) -> Layer:
    if line.kind == "input-node":
        if line.name not in ("input", "ivector"):
            raise UnsupportedError(
                f'its output depends on the input "{line.name}".\n  '
                'Only "input" and "ivector" can be fed, as in Kaldi\'s decoders.'
            )
        return Layer(line.size("dim"))
    if line.kind == "dim-range-node":
        start, dim = line.size("dim-offset", 0), line.size("dim")
        cut = Component(start + dim, dim, lambda emit, x: columns(emit, x, start, dim))
        return Layer(dim, cut, Read(line.text("input-node")))
    source = parse_descriptor(line.text("input"), line.name, line.offset)
    if line.kind == "output-node":
        return Layer(0, Component(0, 0, lambda _, x: x), source)
    if line.text("component") not in components:
        line.fail(f'uses the component "{line.text("component")}", which the file lacks')
    kind, fields = components[line.text("component")]
    if kind not in READERS:
        raise UnsupportedError(
            f'the node "{line.name}" uses {fields.owner} (at byte {fields.offset}), which '
            "loopwise does not know.\n  docs/kaldi.md lists the components that it translates."
        )
    component = READERS[kind](fields)
    taps = [
        Compound("IfDefined", (moved(source, tap),))
        if tap in component.optional_taps
        else moved(source, tap)
        for tap in (component.taps if component.input_dim else ())
    ]
    return Layer(component.output_dim, component, Compound("Append", tuple(taps)))


def _dim_of(term: Descriptor, layers: Mapping[str, Layer], line: _Line) -> int:
    if not isinstance(term, Compound):
        return term.dim if isinstance(term, Filler) else layers[term.node].dim
    sizes = [_dim_of(operand, layers, line) for operand in term.operands]
    if term.kind != "Append" and len(set(sizes)) > 1:
        line.fail(f"has a {term.kind} of the sizes {sizes}")
    return sum(sizes) if term.kind == "Append" else sizes[0]
