"""`InferenceSession`, which stands in for ONNX Runtime's."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from loopwise.api.model import compile
from loopwise.api.session_info import ModelInfo, ModelMetadata, NodeArg
from loopwise.api.session_options import CPU_PROVIDER, USE_RUN, Refused, RunOptions, SessionOptions
from loopwise.errors import FeedError, OptionError, UnsupportedError, quoted, suggestion
from loopwise.formats.sources import ModelSource, load_graph
from loopwise.graph import Graph, Symbol
from loopwise.rewrite.specialize import fix_shapes

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]] | None


class InferenceSession:
    """A compiled model behind ONNX Runtime's interface. Threads may share it."""

    io_binding = Refused(USE_RUN)
    run_with_iobinding = Refused(USE_RUN)
    run_with_ort_values = Refused(USE_RUN)
    run_async = Refused("Call `run` in a thread of your own; long runs release the GIL.")

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **hints: object,  # Such as `disabled_optimizers`, which name parts of ONNX Runtime.
    ) -> None:
        self._options = _checked(SessionOptions() if sess_options is None else sess_options)
        _warn_of_other_providers(providers)
        graph = load_graph(path_or_bytes, snapshot=True, any_opset=True)
        _override_dimensions(graph, self._options.dimension_overrides)
        self._info = ModelInfo(graph)
        model = compile(graph, threads=max(self._options.intra_op_num_threads, 0) or None)
        self._run, self._output_names = model.run, model.output_names

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs that are named, or all of them. They belong to the caller."""
        if run_options is not None and run_options.terminate:
            raise OptionError("`RunOptions.terminate` is set.\n  Clear it to run again.")
        results = self._run(input_feed)
        try:
            return [results[name] for name in output_names or self._output_names]
        except (KeyError, TypeError):
            raise _bad_output_names(output_names, self._output_names) from None

    def get_inputs(self) -> list[NodeArg]:
        return self._info.inputs(optional=False)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._info.inputs(optional=True)

    def get_outputs(self) -> list[NodeArg]:
        return self._info.outputs()

    def get_modelmeta(self) -> ModelMetadata:
        return self._info.metadata()

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(
        self,
        providers: Providers = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        _warn_of_other_providers(providers)

    def end_profiling(self) -> str:
        """The name of the profile's file: empty, as profiling is never on."""
        return ""

    def enable_fallback(self) -> None:
        """There is no second provider to fall back to."""

    def disable_fallback(self) -> None:
        """There is no second provider to fall back to."""


def _checked(options: object) -> SessionOptions:
    if not isinstance(options, SessionOptions):
        kind = type(options)
        raise OptionError(
            f"`sess_options` is a {kind.__module__}.{kind.__name__}.\n  "
            "Pass a loopwise.SessionOptions, and pass providers as `providers=`."
        )
    if not isinstance(options.intra_op_num_threads, int):
        raise OptionError(
            f"`intra_op_num_threads` must be an int; it is {options.intra_op_num_threads!r}."
        )
    if options.enable_profiling:
        raise UnsupportedError(
            "`enable_profiling` is set, but compiled code has no operators left to time.\n  "
            "Turn it off; `loopwise plan` lists the kernels and `loopwise bench` times a run."
        )
    if options.optimized_model_filepath:
        raise UnsupportedError(
            "`optimized_model_filepath` is set, but a session makes native code, not a model.\n  "
            "Clear it, and write an optimized model with loopwise.optimize_file."
        )
    return options


def _warn_of_other_providers(providers: Providers) -> None:
    """ONNX Runtime, too, goes on with the CPU when a provider is not available."""
    if not isinstance(providers, list | tuple | None):
        raise OptionError(
            f'`providers` must be a list such as ["{CPU_PROVIDER}"]; it is {providers!r}.'
        )
    names = [each[0] if isinstance(each, tuple) and each else each for each in providers or ()]
    if others := [name for name in names if name != CPU_PROVIDER]:
        warnings.warn(f"loopwise runs on the CPU, and ignores {quoted(others)}.", stacklevel=3)


def _override_dimensions(graph: Graph, sizes: Mapping[str, int]) -> None:
    shapes = {
        value.name: [sizes.get(d.name) if isinstance(d, Symbol) else None for d in value.shape]
        for value in graph.inputs
        if value.shape
    }
    fix_shapes(graph, shapes)


def _bad_output_names(given: object, known: Sequence[str]) -> FeedError:
    problem = "The first argument of `run` must be a list of output names, or None."
    if isinstance(given, list | tuple):
        name = next(name for name in given if not isinstance(name, str) or name not in known)
        problem = f'The model has no output "{name}".{suggestion(name, known)}'
    return FeedError(f"{problem}\n  The outputs are {quoted(known)}.")
