"""Decides when a model is compiled, and for which shapes.

The first run specializes on its shapes. When others follow, the dimensions that changed become
run-time sizes, so that further lengths cost no compile. The later stages of such a variant
do not wait for their own sizes to change.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from loopwise import pipeline
from loopwise.api.stages import Run, Staged
from loopwise.errors import LoopwiseError
from loopwise.graph import Dim, Graph, Symbol
from loopwise.graph.core import CONTENT_LIMIT
from loopwise.options import Options
from loopwise.recurrence import end_stage
from loopwise.rewrite.deciding import deciding_inputs
from loopwise.runtime.executable import Binding, Executable
from loopwise.runtime.memory import Array

_MOST_VARIANTS = 16

Shapes = dict[str, tuple[int, ...]]
Variant = Executable | Staged


class Variants:
    def __init__(
        self, graph: Graph, options: Options, compile_stage: Callable[[Graph, Options], Run]
    ) -> None:
        self.graph, self.options, self.compile_stage = graph, options, compile_stage
        self.deciding = deciding_inputs(graph)
        self.compiled: list[tuple[Variant, Shapes]] = []  # With the shapes that each was made for.

    def bind(self, feeds: Mapping[str, Array]) -> Binding:
        for executable, _ in self.compiled:
            if binding := executable.bind(feeds):
                return binding
        values = {
            name: array.copy()
            for name, array in feeds.items()
            if name in self.deciding and array.size <= CONTENT_LIMIT
        }
        shapes = {name: array.shape for name, array in feeds.items() if name not in values}
        binding = self.compile(shapes, values).bind(feeds)
        assert binding is not None
        return binding

    def compile(self, shapes: Shapes, values: Mapping[str, Array]) -> Variant:
        ranks = {name: len(shape) for name, shape in shapes.items()}
        earlier = [s for _, s in self.compiled if {n: len(each) for n, each in s.items()} == ranks]
        executable = None
        if self.options.sizes_vary:
            try:
                executable = self._compile_for([*earlier, shapes], values)
            except LoopwiseError:
                self.options = replace(self.options, sizes_vary=False)
        if not executable and any(seen != shapes for seen in earlier):
            # If this fails, fixed shapes either work, or give the message in plain numbers.
            with suppress(LoopwiseError):
                executable = self._compile_for([*earlier, shapes], values)
        executable = executable or self._compile_for([shapes], values)
        self.compiled.append((executable, shapes))
        del self.compiled[:-_MOST_VARIANTS]
        return executable

    def _compile_for(self, examples: list[Shapes], values: Mapping[str, Array]) -> Variant:
        """Dimensions that changed in step across `examples` become one run-time size."""
        symbols: dict[tuple[tuple[int, ...], Dim | None], Symbol] = {}
        declared = {v.name: v.shape for v in self.graph.inputs if self.options.sizes_vary}

        def dim(name: str, axis: int) -> Dim:
            history = tuple(each[name][axis] for each in examples)
            spelling = shape[axis] if (shape := declared.get(name)) else None
            # A size of 1 may broadcast, and a 0 on a later axis is the sign of a carried number.
            is_plain = history[0] > 1 or history[0] == axis == 0
            if len(set(history)) == 1 and (isinstance(spelling, int | None) or not is_plain):
                return history[0]
            return symbols.setdefault((history, spelling), Symbol("n"))

        shapes = {
            name: tuple(dim(name, axis) for axis in range(len(shape)))
            for name, shape in examples[-1].items()
        }
        example = {symbol: history[-1] for (history, _), symbol in symbols.items()}
        graph = pipeline.specialize(self.graph, self.options, shapes, values, example)
        stage = end_stage(graph)
        first = replace(pipeline.compile_graph(graph, self.options), fixed=values)
        later = replace(self.options, sizes_vary=bool(symbols))
        return Staged(first, stage, self.compile_stage(stage.graph, later)) if stage else first
