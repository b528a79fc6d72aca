"""Learning curves, as JSON Lines, for TensorBoard, and as a picture."""

import io
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from placement.graphs.support.errors import InputError, import_extra
from placement.graphs.support.files import PathLike, check_writable, naming, write_atomically

PICTURES = (".png", ".svg", ".pdf")
PANELS = {
    "time over unsplit": ("mean_over_unsplit", "validation_over_unsplit"),
    "share that fits": ("feasible_share",),
    "entropy, nats an episode": ("entropy",),
}


class Curves(ExitStack):
    """A row for each update. Rows past the `kept` first are of work that a kill undid, and are dropped."""

    def __init__(self, path: PathLike | None, tensorboard: PathLike | None, kept: int) -> None:
        super().__init__()
        self._path, self._board = path, None
        self.rows: list[dict[str, Any]] = []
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
                with suppress(ValueError):  # a plot can do without rows that were edited
                    self.rows = [json.loads(line) for line in earlier[:kept]]
                self._file = self.enter_context(open(path, "a", encoding="utf-8"))  # noqa: SIM115

    def add(self, row: Mapping[str, Any]) -> None:
        row = {key: None if value == math.inf else value for key, value in row.items()}
        self.rows.append(row)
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


def check_plot(path: PathLike) -> None:
    if Path(path).suffix.lower() not in PICTURES:
        raise InputError(f"{path}: a plot's name must end in {', '.join(PICTURES)}")
    check_writable(path)
    import_extra("matplotlib", "plot")


def plot_curves(rows: Sequence[Mapping[str, Any]], path: PathLike) -> None:
    """Training curves are running means, since each update has a problem of its own."""
    from matplotlib.figure import Figure

    figure, window = Figure((11, 3.2), layout="constrained"), max(1, len(rows) // 25)
    for axes, (title, keys) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for key in keys:
            if points := [(row["evaluations"], row[key]) for row in rows if row.get(key) is not None]:
                x, y = np.array(points).T
                size = 1 if key.startswith("validation") else min(window, len(y))
                label = "validation" if key.startswith("validation") else "training"
                axes.plot(x[size - 1 :], np.convolve(y, np.ones(size) / size, "valid"), label=label)
                axes.legend()
        axes.set(title=title, xlabel="evaluations")
    picture = io.BytesIO()
    figure.savefig(picture, format=Path(path).suffix[1:].lower())
    write_atomically(path, picture.getvalue())
