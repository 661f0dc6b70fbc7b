"""`Runner`: runs a recipe natively if it can, and else with Python's help."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from loopwise.errors import UnsupportedError
from loopwise.jit.native import NativeRunner
from loopwise.runtime.feeds import Feeds

if TYPE_CHECKING:
    from loopwise.jit.mixed import Mixed


class Runner(NativeRunner):
    _mixed: Mixed | None = None

    def _recover(self, refusal: UnsupportedError) -> bool:
        from loopwise.jit.mixed import Mixed, can_run_mixed

        is_mixed = self._mixed is not None and self._call == self._mixed.run
        if is_mixed or not can_run_mixed(self._recipe, refusal):
            return False
        self._mixed = mixed = Mixed(self._recipe)
        self.inputs, self.output_names, self._call = mixed.inputs, mixed.output_names, mixed.run
        return True

    def _warm(self, given: Mapping[str, Any]) -> Feeds:
        return self._mixed.warm(given) if self._mixed else super()._warm(given)

    def _drawing(self) -> list[NativeRunner]:
        """The runners whose counts of calls decide the next random draws."""
        return [each for each in (self._mixed.runners if self._mixed else [self]) if each._key]
