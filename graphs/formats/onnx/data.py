"""Weights that an ONNX model keeps in other files. They are read only to run or export it."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx
from onnx.external_data_helper import uses_external_data

from placement.graphs.formats.onnx.walk import count_bytes, stored_tensors
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import naming

MAX_INLINE_BYTES = 2**25  # on the way to a runtime, weights inside a model are copied several times
SMALL_BYTES = 2**13  # runtimes need shapes and axes inside the model
ALIGNMENT = 2**12

Written = dict[tuple, tuple[int, int]]  # for where a weight was, its offset and length now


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


def embed(tensor: onnx.TensorProto, folder: Path) -> None:
    tensor.raw_data = read_external(tensor, folder)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    """Also the way to free what was cleared: protobuf releases memory only with a whole message."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def has_external_data(model: onnx.ModelProto) -> bool:
    return any(map(uses_external_data, stored_tensors(model)))


def needs_data_file(model: onnx.ModelProto) -> bool:
    return has_external_data(model) or sum(map(_size, stored_tensors(model))) > MAX_INLINE_BYTES


def move_weights(model: onnx.ModelProto, folder: Path, path: Path, written: Written | None = None) -> None:
    """Add the large weights to `path`, and point the model at it. `folder` holds those now external.

    Models that give the same `written` share one copy of each external weight.
    """
    written = {} if written is None else written
    places = []
    with open(path, "ab") as file:
        for tensor in list(stored_tensors(model)):
            external = uses_external_data(tensor)
            if _size(tensor) > SMALL_BYTES and (external or tensor.HasField("raw_data")):
                key = (folder, _size(tensor), *(entry.value for entry in tensor.external_data))
                if not (external and key in written):
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    data = read_external(tensor, folder) if external else tensor.raw_data
                    written[key] = file.tell(), file.write(data)
                places.append((tensor, *written[key]))
            elif external:
                embed(tensor, folder)
    for tensor, offset, length in places:  # only now, so that a failure leaves the model usable
        tensor.ClearField("raw_data")
        tensor.ClearField("external_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for field, value in (("location", path.name), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=field, value=str(value))


@contextmanager
def loadable(model: onnx.ModelProto, folder: Path) -> Iterator[bytes | str]:
    """The model as bytes, or as a temporary file beside its external weights, which runtimes then map."""
    if not has_external_data(model):
        yield model.SerializeToString()
        return
    path = folder / f"{secrets.token_hex(8)}.onnx"
    try:
        path.write_bytes(model.SerializeToString())
        yield str(path)
    finally:
        with suppress(OSError):  # on Windows a runtime may still hold it
            path.unlink()
