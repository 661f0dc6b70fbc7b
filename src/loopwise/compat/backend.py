"""The `onnx.backend` interface over `compile`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend import base

from loopwise import pipeline
from loopwise.errors import FeedError, LoopwiseError, OptionError
from loopwise.graph import Array
from loopwise.jit.model import Model, compile
from loopwise.options import Options
from loopwise.rewrite.expansion import NeedsReference

_OPTIONS = inspect.signature(compile).parameters


def _named(inputs: Any, *choices: Sequence[str]) -> dict[str, Any]:
    """Inputs by name. A list gets the first of `choices` that is as long."""
    if not isinstance(inputs, Mapping):
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        names = next((names for names in choices if len(names) == len(given)), None)
        if names is None:
            raise FeedError(
                f"{len(given)} inputs are given, but {list(choices[0])} are needed.\n  "
                "Give one array for each, in order, or a dictionary by name."
            )
        inputs = dict(zip(names, given, strict=True))
    return {
        name: numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
        for name, x in inputs.items()
    }


def _declared(name: str, array: Array) -> onnx.ValueInfoProto:
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, code, array.shape)


class BackendRep(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._results = base.namedtupledict("Outputs", model.output_names)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Takes a dictionary, a list or one array. The results go by position and by name."""
        every = [each.name for each in self.model.inputs]
        required = [each.name for each in self.model.inputs if not each.is_optional]
        results = self.model.run(_named(inputs, required, every))
        return self._results(*(results[name] for name in self.model.output_names))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
        """Whether the model is valid, and its operators are known."""
        try:
            pipeline.prepare(model, Options())
        except NeedsReference:
            pass
        except LoopwiseError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        """Takes the options of `compile`. Test runners pass others, which are ignored."""
        if not cls.supports_device(device):
            raise OptionError(f'loopwise cannot run on "{device}".\n  Use the device "CPU".')
        return BackendRep(compile(model, **{k: v for k, v in options.items() if k in _OPTIONS}))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Runs one node at the newest opset, unless `opset_version` names another."""
        names = [name for name in node.input if name]
        feeds = {name: np.asarray(x) for name, x in _named(inputs, names).items()}
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], "node", [*map(_declared, feeds, feeds.values())], outputs)
        opset = helper.make_opsetid(
            "", options.get("opset_version", onnx.defs.onnx_opset_version())
        )
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device)
