"""`onnx.backend` takes a module as a backend, and this is the one to give it."""

from loopwise.compat.backend import Backend

is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
