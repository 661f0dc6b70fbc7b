"""Weights in and out of `TensorProto`, external data included."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from loopwise import limits
from loopwise.errors import ModelError
from loopwise.frontends.onnx.schemas import as_text
from loopwise.frontends.paths import Extent, external_file
from loopwise.graph import Array, DType, Weights

# Where external data lies: with the model's file, or in memory under its extents.
Outside: TypeAlias = Path | Mapping[Extent, bytes | memoryview] | None


def dtype_of(code: int) -> DType | None:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        return None


def read_weights(proto: TensorProto, outside: Outside) -> Weights:
    dtype, shape = dtype_of(proto.data_type), tuple(proto.dims)
    if dtype is None or any(size < 0 for size in shape):
        raise ModelError(
            f'Tensor "{proto.name}" has element type {proto.data_type} and shape {list(shape)}, '
            "which ONNX does not allow.\n  The file is damaged; export the model again."
        )
    limits.check_shape(f'Tensor "{proto.name}"', shape)
    if proto.data_location == TensorProto.EXTERNAL:
        # Read now: a compiled model must not change, or crash, when the file later does.
        return Weights(dtype, shape, _read_external(proto, dtype, outside), proto)
    return Weights(dtype, shape, lambda: _decode(proto), proto)


def read_sparse_weights(proto: SparseTensorProto, outside: Outside) -> Weights:
    values, indices = read_weights(proto.values, outside), read_weights(proto.indices, outside)
    shape = tuple(proto.dims)
    limits.check_shape(f'Tensor "{proto.values.name}"', shape)

    def densify() -> Array:
        try:
            dense = np.zeros(shape, values.dtype)
            if indices.array.ndim == 1:
                dense.reshape(-1)[indices.array] = values.array
            else:
                dense[tuple(indices.array.T)] = values.array
        except (IndexError, ValueError, MemoryError) as error:
            raise ModelError(f'Sparse tensor "{proto.values.name}" is damaged: {error}') from error
        return dense

    inside = TensorProto.EXTERNAL not in (proto.values.data_location, proto.indices.data_location)
    return Weights(values.dtype, shape, densify, proto if inside else None)


def is_sparse(weights: Weights) -> bool:
    return isinstance(weights.origin, SparseTensorProto)


def _decode(proto: TensorProto) -> Array:
    try:
        return numpy_helper.to_array(proto)
    except (ValueError, TypeError, OverflowError) as error:
        raise ModelError(
            f'Tensor "{proto.name}" does not hold the {list(proto.dims)} elements that it '
            f"declares ({error}).\n  The file is damaged; export the model again."
        ) from error


def extent_of(proto: TensorProto) -> Extent:
    entries = {entry.key: entry.value for entry in proto.external_data}
    dtype = dtype_of(proto.data_type)
    whole = 0 if dtype is None else math.prod(proto.dims) * dtype.itemsize
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", whole))
    return entries.get("location", ""), offset, length


def place_outside(proto: TensorProto, offset: int, length: int) -> None:
    """Mark the data as external, at this range of some file."""
    proto.data_location = TensorProto.EXTERNAL
    proto.external_data.add(key="offset", value=str(offset))
    proto.external_data.add(key="length", value=str(length))


def _read_external(proto: TensorProto, dtype: DType, outside: Outside) -> Array:
    if isinstance(outside, Mapping):
        data = np.frombuffer(outside[extent_of(proto)], np.uint8)
    else:
        data = _read_file(proto, dtype, outside)
    if data.size == math.prod(proto.dims) * dtype.itemsize and not dtype.hasobject:
        return data.view(dtype).reshape(tuple(proto.dims))
    packed = TensorProto(
        name=proto.name, data_type=proto.data_type, dims=proto.dims, raw_data=data.tobytes()
    )
    return _decode(packed)


def _read_file(proto: TensorProto, dtype: DType, model: Path | None) -> Array:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = entries.get("location", "")
    problem = f'Cannot read the weights of "{proto.name}" from "{location}".\n  '
    if model is None:
        raise ModelError(
            f"{problem}The model came without a path, so its folder is not known. "
            "Pass the path of the .onnx file instead."
        )
    try:
        path = external_file(model, location)
        offset, count = int(entries.get("offset", 0)), math.prod(proto.dims)
        available = path.stat().st_size - offset
        length = int(entries.get("length", min(count * dtype.itemsize, available)))
        if offset < 0 or not 0 <= length <= available:
            raise ValueError(f"it is too short for {length} bytes at offset {offset}")
        return np.fromfile(path, np.uint8, length, offset=offset)
    except ModelError as error:
        raise ModelError(f"{problem}{error}") from None
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise ModelError(f"{problem}{error}. Copy or export the model again.") from error


def write_weights(weights: Weights, proto: TensorProto) -> None:
    """Fill `proto` with the data itself, wherever it came from."""
    origin = weights.origin if isinstance(weights.origin, TensorProto) else None
    if origin is not None and origin.data_location != TensorProto.EXTERNAL:
        proto.CopyFrom(origin)
        return
    describe_weights(weights, proto)
    if weights.dtype.hasobject:
        proto.string_data.extend(numpy_helper.from_array(weights.array).string_data)
    else:
        proto.raw_data = bytes(raw_bytes(weights))


def describe_weights(weights: Weights, proto: TensorProto) -> None:
    """Fill in all but the data."""
    proto.data_type = helper.np_dtype_to_tensor_dtype(weights.dtype)
    proto.dims.extend(weights.shape)
    if isinstance(weights.origin, TensorProto):
        proto.metadata_props.extend(weights.origin.metadata_props)
        if weights.origin.doc_string:
            proto.doc_string = as_text(weights.origin.doc_string)


def raw_bytes(weights: Weights) -> memoryview:
    """The numbers as ONNX stores them, with no copy where they already lie that way."""
    if weights.dtype.isbuiltin != 1 and weights.dtype.itemsize == 1:
        return memoryview(numpy_helper.from_array(weights.array).raw_data)  # They may be packed.
    return np.ascontiguousarray(weights.array).reshape(-1).view(np.uint8).data
