"""The file that keeps a trained model: arrays in safetensors format, and a JSON header. It holds no code."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from placement.graphs.support.errors import InputError, some
from placement.graphs.support.files import PathLike, check_version, naming, write_atomically


@dataclass(frozen=True)
class TensorFormat:
    """One kind of such file."""

    kind: str  # what messages call it, such as "policy"
    key: str  # of the header, in the safetensors metadata
    version: int  # the one that is written, and the newest that is read
    command: str  # that makes such a file

    def write(self, path: PathLike, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        metadata = {self.key: json.dumps({"version": self.version, **header})}
        contiguous = {name: np.array(value, order="C") for name, value in arrays.items()}
        write_atomically(path, safetensors.numpy.save(contiguous, metadata))

    def read(self, path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The header, with a "version" that this release reads, and the arrays, all finite and writable."""
        with naming(path):
            with open(path, "rb") as file:  # safetensors does not say why a file cannot be opened
                if not file.read(1):
                    raise InputError("the file is empty")
            try:
                with safetensors.safe_open(str(path), "numpy") as stored:
                    header = self._header(stored.metadata() or {})
                    arrays = {name: np.array(stored.get_tensor(name)) for name in stored.keys()}  # noqa: SIM118
            except (safetensors.SafetensorError, TypeError, AttributeError) as error:
                raise InputError(
                    f"not a {self.kind}'s file, or a damaged one ({error}); `{self.command}` makes one"
                ) from None
            if broken := [name for name, value in arrays.items() if not np.isfinite(value).all()]:
                raise self.damaged(f"{some(broken)} hold values that are not finite")
            return header, arrays

    def damaged(self, cause: str) -> InputError:
        return InputError(f"the {self.kind} is damaged: {cause}")

    def _header(self, metadata: Mapping[str, str]) -> dict[str, Any]:
        if self.key not in metadata:
            raise InputError(
                f"a safetensors file, but not a placement {self.kind}; `{self.command}` makes one"
            )
        try:
            header = json.loads(metadata[self.key])
        except ValueError:
            header = None
        if not isinstance(header, dict):
            raise self.damaged("its header is not a JSON object")
        check_version(header.get("version"), self.version, self.kind)
        return header
