"""`InferenceSession`, which stands in for ONNX Runtime's."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from loopwise.api import pickles
from loopwise.compat.io_binding import IOBinding
from loopwise.compat.session_options import (
    CPU_PROVIDER,
    Refused,
    RunOptions,
    SessionOptions,
    session_seed,
)
from loopwise.compat.session_types import ModelMetadata, NodeArg
from loopwise.compat.values import OrtValue, content_of
from loopwise.errors import FeedError, OptionError, UnsupportedError, quoted, suggestion
from loopwise.frontends.snapshot import path_of
from loopwise.jit.model import Model
from loopwise.jit.recipe import Recipe
from loopwise.options import CacheOption, Options, Shapes

if TYPE_CHECKING:
    from loopwise.compat.session_info import ModelInfo
    from loopwise.frontends.sources import ModelSource

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]] | None


class InferenceSession:
    """A compiled model behind ONNX Runtime's interface. Threads may share it."""

    # Packages read this to find the files beside the model. A restored pickle has no path.
    _model_path: str | None = None

    run_async = Refused("Call `run` in a thread of your own; long runs release the GIL.")

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        cache: CacheOption = True,
        **hints: object,  # Such as `disabled_optimizers`, which name parts of ONNX Runtime.
    ) -> None:
        self._options = _checked(SessionOptions() if sess_options is None else sess_options)
        _warn_of_other_providers(providers)
        threads = max(self._options.intra_op_num_threads, 0) or None
        options = Options.of(threads=threads, seed=session_seed(), cache=cache)
        recipe = Recipe.of(path_or_bytes, options)
        if sizes := self._options.dimension_overrides:
            shapes = recipe.recall(("overrides", sizes), lambda: _overridden(recipe, sizes))
            recipe = replace(recipe, options=replace(options, shapes=shapes))
        self._adopt(Model(recipe, recipe.options))
        self._model_path = path_of(path_or_bytes)

    def _adopt(self, model: Model) -> None:
        self._model, self._run, self._output_names = model, model.run, model.output_names

    def __reduce__(self) -> pickles.Reduced:
        model, settings = self._model, asdict(self._options)
        return pickles.reduced("session", model._recipe, calls=model._counts(), settings=settings)

    @staticmethod
    def _restored(recipe: Recipe, calls: list[int], settings: pickles.Record) -> InferenceSession:
        session = object.__new__(InferenceSession)
        session._options = SessionOptions.of(settings)
        session._adopt(Model._restored(recipe, calls))
        return session

    @cached_property
    def _info(self) -> ModelInfo:
        from loopwise.compat.session_info import ModelInfo

        recipe = self._model._recipe
        return ModelInfo(recipe.read(), recipe.options.shapes)

    @cached_property
    def _declared(self) -> tuple[list[NodeArg], list[NodeArg], ModelMetadata]:
        def describe() -> tuple[list[NodeArg], list[NodeArg], ModelMetadata]:
            info = self._info
            return info.inputs(optional=False), info.inputs(optional=True), info.metadata()

        return self._model._recipe.recall("session", describe)

    @cached_property
    def _outputs(self) -> list[NodeArg]:
        return self._model._recipe.recall("session outputs", lambda: self._info.outputs())

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs that are named, or all of them. They belong to the caller."""
        if run_options is not None and run_options.terminate:
            raise _terminated()
        results = self._run(input_feed)
        try:
            return [results[name] for name in output_names or self._output_names]
        except (KeyError, TypeError):
            raise _bad_output_names(output_names, self._output_names) from None

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feeds = {name: content_of(value, name) for name, value in input_dict_ort_values.items()}
        return list(map(OrtValue, self.run(output_names, feeds, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """An output may share memory with an input, as a cache does with its past."""
        if run_options is not None and run_options.terminate:
            raise _terminated()
        if not isinstance(iobinding, IOBinding):
            raise FeedError(f"{iobinding!r} is no IOBinding.\n  Make one with `io_binding`.")
        iobinding._run(self._model)

    def warm(self, input_feed: Mapping[str, Any]) -> None:
        """As `Model.warm`: compile now for all sizes. ONNX Runtime has no such method."""
        self._model.warm(input_feed)

    def get_inputs(self) -> list[NodeArg]:
        return deepcopy(self._declared[0])

    def get_overridable_initializers(self) -> list[NodeArg]:
        return deepcopy(self._declared[1])

    def get_outputs(self) -> list[NodeArg]:
        return deepcopy(self._outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return deepcopy(self._declared[2])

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


def _terminated() -> OptionError:
    return OptionError("`RunOptions.terminate` is set.\n  Clear it to run again.")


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
            "Turn it off; `loopwise explain` times each kernel, and `loopwise bench` a whole run."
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


def _overridden(recipe: Recipe, sizes: Mapping[str, int]) -> Shapes:
    from loopwise.compat.session_info import overridden_shapes

    return overridden_shapes(recipe.read(), sizes)


def _bad_output_names(given: object, known: Sequence[str]) -> FeedError:
    problem = "The first argument of `run` must be a list of output names, or None."
    if isinstance(given, list | tuple):
        name = next(name for name in given if not isinstance(name, str) or name not in known)
        problem = f'The model has no output "{name}".{suggestion(name, known)}'
    return FeedError(f"{problem}\n  The outputs are {quoted(known)}.")
