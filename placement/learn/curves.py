"""Learning curves, as JSON Lines and for TensorBoard."""

import json
import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from placement.graphs.errors import import_extra
from placement.graphs.files import PathLike, naming, write_atomically


class Curves(ExitStack):
    """A row for each update. Rows past the `kept` first are of work that a kill undid, and are dropped."""

    def __init__(self, path: PathLike | None, tensorboard: PathLike | None, kept: int) -> None:
        super().__init__()
        self._path, self._board = path, None
        if tensorboard is not None:
            import_extra("tensorboard", "tensorboard")
            from torch.utils.tensorboard import SummaryWriter

            with naming(tensorboard):
                Path(tensorboard).mkdir(parents=True, exist_ok=True)
                self._board = self.enter_context(SummaryWriter(str(tensorboard), purge_step=kept + 1))
        if path is not None:
            with naming(path):
                earlier = Path(path).read_bytes().splitlines(True) if kept and Path(path).is_file() else []
                write_atomically(path, b"".join(earlier[:kept]))
                self._file = self.enter_context(open(path, "a", encoding="utf-8"))  # noqa: SIM115

    def add(self, row: Mapping[str, Any]) -> None:
        row = {key: None if value == math.inf else value for key, value in row.items()}
        if self._path is not None:
            with naming(self._path):
                print(json.dumps(row), file=self._file, flush=True)
        if self._board is not None:
            for key, value in row.items():
                if isinstance(value, int | float) and key not in ("update", "problem"):
                    self._board.add_scalar(key, value, row["update"])

    def flush(self) -> None:
        if self._board is not None:
            self._board.flush()
