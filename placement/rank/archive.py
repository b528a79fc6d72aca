"""Reading arrays from an untrusted .npz file, a block of rows at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from lzma import LZMAError
from tokenize import TokenError
from typing import IO, NamedTuple

import numpy as np

from placement.graphs.support.errors import InputError, some
from placement.graphs.support.files import PathLike, naming

BLOCK_BYTES = 2**24

# What zipfile and NumPy raise on damaged, encrypted or strangely compressed members.
_DAMAGE = (zipfile.BadZipFile, zlib.error, LZMAError, EOFError, RuntimeError, SyntaxError, TokenError)


class Header(NamedTuple):
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype


class Archive:
    """The arrays of one file. Their headers are checked before any data is inflated."""

    def __init__(self, file: zipfile.ZipFile, max_bytes: int) -> None:
        self._file = file
        self._members = {member.filename.removesuffix(".npy"): member for member in file.infolist()}
        inflated = sum(member.file_size for member in file.infolist())
        if inflated > max_bytes:
            raise InputError(
                f"the archive inflates to {inflated / 2**20:,.1f} MiB, over the limit of "
                f"{max_bytes / 2**20:,.1f} MiB; if you trust it, raise the limit with --max-bytes"
            )
        for key, member in self._members.items():
            if member.filename.endswith(".npy"):
                self._header(key)

    def __contains__(self, key: str) -> bool:
        return key in self._members

    def shape(self, key: str) -> tuple[int, ...]:
        return self._header(key).shape

    def _header(self, key: str) -> Header:
        with self._opened(key, kinds=None) as (_, header):
            return header

    def text(self, key: str) -> str:
        with self._opened(key, kinds="U") as (stream, header):
            if header.shape != () or header.dtype.itemsize > 1024:
                raise InputError(f"{key!r} must be one short string")
            return str(np.frombuffer(stream.read(), header.dtype, 1)[0])

    def read(self, key: str) -> np.ndarray:
        with self._opened(key) as (stream, header):
            return _whole(stream, header)

    def blocks(self, key: str) -> Iterator[np.ndarray]:
        """The array's rows in order, a few megabytes at a time."""
        with self._opened(key) as (stream, header):
            if header.by_column:  # its rows are not stored in one piece
                yield _whole(stream, header)
                return
            row_bytes = math.prod(header.shape[1:]) * header.dtype.itemsize
            step = max(1, BLOCK_BYTES // max(1, row_bytes))
            for start in range(0, header.shape[0], step):
                rows = min(step, header.shape[0] - start)
                yield _whole(stream, header._replace(shape=(rows, *header.shape[1:])))

    @contextmanager
    def _opened(self, key: str, kinds: str | None = "biuf") -> Iterator[tuple[IO[bytes], Header]]:
        if key not in self._members:
            raise InputError(f"the key {key!r} is missing; the file has {some(self._members, 10) or 'none'}")
        try:
            with self._file.open(self._members[key]) as stream:
                header = _read_header(stream)
                if header.dtype.hasobject:
                    raise InputError(f"{key!r} is a pickled array, which could run code; it is not loaded")
                if kinds is not None and header.dtype.kind not in kinds:
                    wanted = "text" if kinds == "U" else "numbers"
                    raise InputError(f"{key!r} must hold {wanted}, not {header.dtype}")
                declared = math.prod(header.shape) * header.dtype.itemsize
                if min(header.shape, default=0) < 0 or declared > self._members[key].file_size:
                    raise InputError(f"{key!r} declares the shape {header.shape}, and holds less data")
                yield stream, header
        except InputError:
            raise
        except (*_DAMAGE, ValueError) as error:
            raise InputError(f"the array {key!r} is damaged: {error}") from None


def _read_header(stream: IO[bytes]) -> Header:
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    return Header(*read(stream))


def _whole(stream: IO[bytes], header: Header) -> np.ndarray:
    count = math.prod(header.shape)
    flat = np.frombuffer(stream.read(count * header.dtype.itemsize), header.dtype, count)
    return flat.reshape(header.shape, order="F" if header.by_column else "C")


@contextmanager
def open_archive(path: PathLike, max_bytes: int) -> Iterator[Archive]:
    """Errors inside the block are reported under the file's name."""
    with naming(path):
        try:
            file = zipfile.ZipFile(path)
        except (*_DAMAGE, ValueError):
            raise InputError("not an .npz archive, or one that was cut short") from None
        with file:
            yield Archive(file, max_bytes)
