"""Weights that an ONNX model keeps in other files. They are read only to run or export it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from onnx.external_data_helper import uses_external_data

from placement.graphs.errors import InputError
from placement.graphs.files import naming
from placement.graphs.models.onnx_walk import count_bytes, stored_tensors

MAX_INLINE_BYTES = 2**30  # well under protobuf's limit of 2 GiB
SMALL_BYTES = 2**13  # runtimes need shapes and axes inside the model
ALIGNMENT = 2**12


def read_external(tensor: onnx.TensorProto, folder: Path) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(os.path.normpath(entries.get("location", "")))
    if location.anchor or location.parts[:1] in ((), ("..",)) or "\0" in str(location):
        raise InputError(f"the data of {tensor.name!r} must lie in the model's folder, not at '{location}'")
    numbers = entries.get("offset", "0"), entries.get("length", str(_size(tensor)))
    if not all(number.isdecimal() for number in numbers):
        raise InputError(f"the offset and length of {tensor.name!r} must be whole numbers")
    offset, length = map(int, numbers)
    path = folder / location
    with naming(path):
        if not path.is_file():
            raise InputError("the model's weights are in this file, which is missing")
        if path.stat().st_size < offset + length:
            raise InputError(f"the file ends before the weights of {tensor.name!r}; is it cut short?")
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(length)


def _size(tensor: onnx.TensorProto) -> int:
    return count_bytes(tensor.data_type, tensor.dims)


def _external(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in stored_tensors(model) if uses_external_data(tensor)]


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def embed(tensor: onnx.TensorProto, folder: Path) -> None:
    tensor.raw_data = read_external(tensor, folder)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def save_onnx(model: onnx.ModelProto, folder: Path, path: Path) -> None:
    """Write `path`. Weights that are external, in `folder`, are copied one at a time to `path`.data."""
    if _external(model):
        model = _copy(model)
        location = f"{path.name}.data"
        with open(path.with_name(location), "wb") as file:
            for tensor in _external(model):
                if _size(tensor) <= SMALL_BYTES:
                    embed(tensor, folder)
                    continue
                offset = file.seek(-file.tell() % ALIGNMENT, os.SEEK_CUR)
                length = file.write(read_external(tensor, folder))
                tensor.ClearField("external_data")
                for key, value in (("location", location), ("offset", offset), ("length", length)):
                    tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())


@contextmanager
def loadable(model: onnx.ModelProto, folder: Path) -> Iterator[bytes | str]:
    """The model with its weights, as bytes, or as the path of a temporary file if it is too large."""
    if not _external(model):
        yield model.SerializeToString()
    elif sum(map(_size, stored_tensors(model))) <= MAX_INLINE_BYTES:
        model = _copy(model)
        for tensor in _external(model):
            embed(tensor, folder)
        yield model.SerializeToString()
    else:
        with tempfile.TemporaryDirectory(prefix="placement-", ignore_cleanup_errors=True) as scratch:
            save_onnx(model, folder, path := Path(scratch) / "model.onnx")
            yield str(path)
