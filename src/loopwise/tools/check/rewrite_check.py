"""Runs an optimized model beside the file that it came from, and says what came of it."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from loopwise.errors import EditError, FeedError
from loopwise.frontends.onnx.reader import read_opsets
from loopwise.frontends.onnx.tensors import dtype_of
from loopwise.frontends.onnx.writer import write_model
from loopwise.frontends.snapshot import is_text_path
from loopwise.graph import Array, Graph
from loopwise.rewrite.cse import is_pure
from loopwise.tools.check.amplification import Shaken
from loopwise.tools.check.comparison import disagreement, relative_errors
from loopwise.tools.check.judges import Crashed, Declined, Judge, OnnxRuntime, Run, Unrewritten
from loopwise.tools.check.probing import Feeds, FeedSearch

_MOST_NODES = 20_000  # For our own compiler.
_MOST_CRASHES = 3
_LONGEST_REASON = 300
_MARGIN = 4  # How many times the measured effect of rounding a difference may be.
_MOST_NOISE = 0.02  # A mean effect of rounding beyond which a wrong model could pass.


def check_rewrite(
    source: Path, constants: Mapping[str, Any], original: Graph, rewritten: Graph
) -> str:
    """The verdict, in words. Raises `EditError` if the models differ.

    `original` is the model at `source` with the options applied, and nothing else done to it.
    """
    nodes = (node for each in rewritten.walk() for node in each.members if not node.subgraphs)
    if draw := next((node for node in nodes if node.schema and not is_pure(node)), None):
        return f"Not checked: {draw} draws random numbers."
    model, fixed = _as_given(source, constants, original)
    obstacles = []
    try:
        if find_spec("onnxruntime"):
            with closing(OnnxRuntime()) as judge:
                comparison = _Comparison(judge, model, fixed, original, rewritten)
                if comparison.run():
                    return comparison.verdict()
            obstacles.append(comparison.obstacle())
        else:
            obstacles.append("ONNX Runtime is not installed.")
        if max(len(each.members) for each in original.walk()) > _MOST_NODES:
            obstacles.append(f"Compiling over {_MOST_NODES:,} nodes would take too long.")
        else:
            comparison = _Comparison(Unrewritten(), model, fixed, original, rewritten)
            if comparison.run():
                notes = [*obstacles, *_unchecked_conversion(original)]
                return "\n  ".join([comparison.verdict(), *notes])
            obstacles.append(comparison.obstacle())
    except FeedError as error:
        return f"Not checked: {error}."
    return "\n  ".join(["Not checked: no feeds could be compared.", *obstacles])


def _as_given(
    source: Path, constants: Mapping[str, Any], original: Graph
) -> tuple[str | bytes, Feeds]:
    """The model before loopwise read it, if that is ONNX, and the feeds for `constants`."""
    proto = original.context.origin
    if proto is None or not proto.graph.output or original.context.is_cut:
        return write_model(original).SerializeToString(), {}
    fixed = {}
    for info in proto.graph.input:
        if info.name in constants:
            tensor = info.type.tensor_type
            array = np.asarray(constants[info.name], dtype_of(tensor.elem_type))
            is_single = array.size == 1 and tensor.HasField("shape")
            fixed[info.name] = array.reshape([1] * len(tensor.shape.dim)) if is_single else array
    return proto.SerializeToString() if is_text_path(source) else str(source), fixed


def _unchecked_conversion(original: Graph) -> Iterator[str]:
    if original.context.origin is not None:
        given, read = read_opsets(original.context.origin.opset_import), original.context.opset
        if given.get("", read) != read:
            yield f"Both were raised to opset {read} alike, so that step is not checked."


class _Comparison:
    def __init__(
        self, judge: Judge, model: str | bytes, fixed: Feeds, original: Graph, rewritten: Graph
    ) -> None:
        self.judge, self.model, self.fixed = judge, model, fixed
        self.original, self.rewritten = original, rewritten
        self.shaken = Shaken(original, judge.load)
        self.agreements = self.crashes = 0
        self.amplified = 0.0  # The largest difference that was put down to rounding.
        self.refusal = ""  # Why the first feeds that were of no use were not.

    def run(self) -> bool:
        """Whether any feeds could be compared."""
        search = FeedSearch(self.original, self._compare)
        try:
            self.before = self.judge.load(self.model)
            search.run()
        except Declined as error:
            self.refusal = f"cannot run the original: {_short(error)}"
        return self.agreements > 0

    def verdict(self) -> str:
        sets = f"{self.agreements} set{'s' * (self.agreements > 1)} of random feeds"
        lines = [f"Checked: the outputs agree on {sets}, in {self.judge.name}."]
        if self.amplified:
            lines.append(
                f"They differ by up to {self.amplified:.1e}, as the original's do when its weights "
                "and feeds change in their last digits."
            )
        if self.crashes:
            lines.append(f"On other feeds, {self.judge.name} crashed in running the original.")
        return "\n  ".join(lines)

    def obstacle(self) -> str:
        return f"{self.judge.name} {self.refusal or 'was given no feeds: all were too large'}."

    @cached_property
    def after(self) -> Run:
        return self.judge.load(write_model(self.rewritten).SerializeToString())

    def _compare(self, feeds: Feeds) -> bool:
        try:
            expected = _flattened(self.before(feeds | self.fixed))
        except Declined as error:
            self.crashes += isinstance(error, Crashed)
            if self.crashes == _MOST_CRASHES:
                raise
            return self._useless(f"cannot run the original on random feeds: {_short(error)}")
        try:
            actual = _flattened(self.after(feeds))
        except Declined as error:
            raise self._difference(feeds, f"only the original runs: {_short(error)}") from error
        if problem := disagreement(actual, expected):
            noise = self._noise(feeds)
            errors = _errors(actual, expected)
            wrong = [y for y in errors if disagreement({y: actual[y]}, {y: expected[y]})]
            if not (errors and all(y in noise and _is_within(errors[y], noise[y]) for y in wrong)):
                raise self._difference(feeds, problem)
            if any(_spread(noise[y])[1] > _MOST_NOISE for y in wrong):
                return self._useless("finds that rounding alone changes the original's outputs")
            self.amplified = max(self.amplified, *(errors[y].max() for y in wrong))
        if not any(map(_is_telling, expected.values())):
            return self._useless("gets only empty or non-finite outputs from the original")
        self.agreements += 1
        return True

    def _useless(self, reason: str) -> bool:
        self.refusal = self.refusal or reason
        return False

    def _noise(self, feeds: Feeds) -> dict[str, Array]:
        """How far rounding was seen to move each element of each output."""
        results = list(map(_flattened, self.shaken.results(feeds)))
        trials = [errors for each in results[1:] if (errors := _errors(each, results[0]))]
        return {y: np.maximum.reduce([each[y] for each in trials]) for y in (*trials, {})[0]}

    def _difference(self, feeds: Feeds, problem: str) -> EditError:
        given = ", ".join(
            f'"{name}" = {feed}' if feed.size == 1 else f'"{name}" {list(feed.shape)}'
            for name, feed in feeds.items()
        )
        return EditError(
            f"The optimized model differs from the original in {self.judge.name}: {problem}.\n  "
            f"The feeds were random: {given or 'none'}.\n  Nothing was written. Find the rule at "
            "fault with --skip. If the model is never given such feeds, fix its inputs with "
            "--shapes or --constants. --no-check writes the result as it is."
        )


def _flattened(results: Mapping[Any, Any], prefix: str = "") -> dict[str, Array]:
    """Sequences and maps become one array for each of their items."""
    arrays: dict[str, Array] = {}
    for key, result in results.items():
        name = f"{prefix}[{key}]" if prefix else key
        if isinstance(result, list | dict):
            items = result if isinstance(result, dict) else dict(enumerate(result))
            arrays |= _flattened(items, name)
        else:
            arrays[name] = np.asarray(result)
    return arrays


def _errors(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> dict[str, Array]:
    """The error of each element. Empty if the outputs differ in their names, types or shapes."""
    forms = [[(y, a.dtype, a.shape) for y, a in each.items()] for each in (actual, expected)]
    if forms[0] != forms[1]:
        return {}
    return {
        y: relative_errors(actual[y], wanted)
        if wanted.dtype.kind == "f"
        else (actual[y] != wanted) * 1.0
        for y, wanted in expected.items()
    }


def _spread(errors: Array) -> Array:
    """The largest error, and the mean, which one flipped element cannot inflate."""
    return np.array([np.max(errors), np.minimum(errors, 1).mean()])


def _is_within(errors: Array, noise: Array) -> bool:
    return bool((_spread(errors) <= _MARGIN * _spread(noise)).all())


def _is_telling(result: Array) -> bool:
    return bool(np.isfinite(result).any() if result.dtype.kind == "f" else result.size)


def _short(error: Exception) -> str:
    text = str(error).rstrip(".")
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}.."
