"""`IOBinding`: the inputs and outputs of a session's runs, named ahead of them."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Protocol

import numpy as np

from loopwise.compat.values import OrtValue, array_at, content_of, require_cpu
from loopwise.errors import FeedError, quoted, suggestion
from loopwise.jit.model import Model
from loopwise.runtime.memory import Array


class _HasModel(Protocol):
    _model: Model


class IOBinding:
    """Bound arrays are not copied: a run reads what they hold by then. One thread may use it."""

    def __init__(self, session: _HasModel) -> None:
        if not isinstance(getattr(session, "_model", None), Model):
            raise FeedError(
                f"An IOBinding belongs to a loopwise session, not to a {type(session).__name__} "
                f"of {type(session).__module__}.\n  Call that session's `io_binding`."
            )
        self._model = session._model
        self._input_names = [each.name for each in self._model.inputs]
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # In the order of binding. None: not yet allocated.
        self._fixed: set[str] = set()  # The outputs whose memory the caller has given.

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        _require_known(name, self._input_names, "input")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, content_of(ortvalue, name))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without a buffer, the next run allocates one, and later runs of that shape reuse it."""
        require_cpu(device_type)
        is_given = buffer_ptr is not None
        self._bind(name, array_at(buffer_ptr or 0, element_type, shape) if is_given else None)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind(name, None if content_of(ortvalue, name) is None else ortvalue.numpy())

    def _bind(self, name: str, array: Array | None) -> None:
        _require_known(name, self._model.output_names, "output")
        if array is not None and not array.flags.writeable:
            raise FeedError(f'The buffer for "{name}" is read-only.\n  Bind a copy of it.')
        self._outputs[name] = array
        (self._fixed.discard if array is None else self._fixed.add)(name)

    def get_outputs(self) -> list[OrtValue]:
        """The bound outputs, in the order in which they were first bound."""
        return list(map(OrtValue, self._outputs.values()))

    def copy_outputs_to_cpu(self) -> list[Any]:
        if any(content is None for content in self._outputs.values()):
            raise FeedError("An output has no value yet.\n  Call `run_with_iobinding` first.")
        return deepcopy(list(self._outputs.values()))

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._fixed.clear()

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    def synchronize_outputs(self) -> None:
        """There is no device to wait for."""

    def _run(self, model: Model) -> None:
        if model is not self._model:
            raise FeedError("This IOBinding is another session's.\n  Make one with `io_binding`.")
        if not self._outputs:
            raise FeedError("No output is bound.\n  Name at least one with `bind_output`.")
        targets = {name: x for name, x in self._outputs.items() if isinstance(x, np.ndarray)}
        results = model._run_into(dict(self._inputs), targets)
        fitting = {name for name, x in targets.items() if _is_like(results[name], x)}
        if misfits := self._fixed - fitting:
            wrong = min(misfits)
            raise FeedError(
                f'The output "{wrong}" is {_described(results[wrong])}, but the buffer bound to it '
                f"is {_described(targets[wrong])}.\n  Bind one that fits, or none."
            )
        for name in self._outputs:
            if name not in fitting:
                self._outputs[name] = results[name]
            elif results[name] is not targets[name]:
                np.copyto(targets[name], results[name])


def _is_like(result: object, array: Array) -> bool:
    kind = (result.dtype, result.shape) if isinstance(result, np.ndarray) else None
    return kind == (array.dtype, array.shape)


def _described(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else "no tensor"


def _require_known(name: str, known: Sequence[str], kind: str) -> None:
    if name not in known:
        raise FeedError(
            f'The model has no {kind} "{name}".{suggestion(name, known)}\n  '
            f"Its {kind}s are {quoted(known)}."
        )
