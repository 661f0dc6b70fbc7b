"""`compile` and `Model`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from loopwise.api import pickles
from loopwise.jit.recipe import Recipe
from loopwise.jit.runner import Runner
from loopwise.limits import model_in_memory
from loopwise.options import CacheOption, CycleDetection, Names, Options, Precision, Shapes

if TYPE_CHECKING:
    from loopwise.frontends.sources import ModelSource


class Model(Runner):
    """A compiled model. It never changes what it computes, and threads may share it."""

    def __init__(self, model: ModelSource | Recipe, options: Options) -> None:
        super().__init__(model if isinstance(model, Recipe) else Recipe.of(model, options))

    def __reduce__(self) -> pickles.Reduced:
        return pickles.reduced("model", self._recipe, calls=self._counts())

    @staticmethod
    def _restored(recipe: Recipe, calls: list[int]) -> Model:
        model = Model(recipe, recipe.options)
        model._resume(calls)
        return model

    def _counts(self) -> list[int]:
        """The counts of calls that a pickle needs: none without a seed."""
        is_seeded = self._recipe.options.seed is not None
        return [runner._calls for runner in self._drawing()] if is_seeded else []

    def _resume(self, calls: list[int]) -> None:
        if any(calls) and len(calls) != len(self._drawing()):
            raise pickles.misfit("its random operators now fall into other stages")
        for runner, count in zip(self._drawing(), calls, strict=False):
            runner._calls = count

    def __repr__(self) -> str:
        inputs = ", ".join(f"{each.name}: {each}" for each in self.inputs)
        return f"<loopwise.Model ({inputs}) -> ({', '.join(self.output_names)})>"


@model_in_memory
def compile(
    model: ModelSource,
    *,
    inputs: Names = None,
    outputs: Names = None,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    skip: Names = None,
    preserve: Names = None,
    precision: Precision = "float32",
    threads: int | None = None,
    seed: int | None = None,
    cycle_detection: CycleDetection = "incremental",
    cache: CacheOption = True,
) -> Model:
    """Compile `model` to native code: at once if all shapes are known, else on the first run.

    `inputs` and `outputs` cut the model at those values.
    `shapes` fixes or names input dimensions, `constants` fixes the values of inputs, `skip` turns
    off passes by name, and `preserve` keeps nodes and values from being rewritten. `threads` is an
    upper limit. `cycle_detection` is how in-place choices are proved safe.
    `precision="bfloat16"` lets products round their operands to that type.
    `seed` makes the sequence of random draws the same in each model that is compiled with it.
    `cache` says whether compiled code is kept on disk for later processes, or names the folder.
    """
    options = Options.of(
        shapes,
        constants,
        skip,
        preserve,
        threads,
        cycle_detection,
        seed,
        cache,
        inputs=inputs,
        outputs=outputs,
        precision=precision,
    )
    return Model(model, options)
