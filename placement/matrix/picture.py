"""A matrix as a heat map."""

import io
from pathlib import Path

import numpy as np

from placement.graphs.support.files import write_atomically
from placement.graphs.support.text import printable
from placement.matrix.ratios import Table


def draw_matrix(table: Table, against: str, path: Path) -> None:
    """Blue is faster than the method `against`, and red slower. A frame marks the training family."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    families = list(next(iter(table.values())))
    logs = np.log(np.array([[cells[name].ratio for name in families] for cells in table.values()], float))
    reach = max(0.05, np.abs(np.nan_to_num(logs)).max())
    labels = [printable(f"{method}, trained on {family}" if family else method) for method, family in table]
    width = 1.2 + 0.085 * max(map(len, labels)) + 1.5 * max(2, len(families))
    figure = Figure((width, 1.3 + 0.5 * len(table)), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.imshow(
        logs, cmap="RdBu_r", vmin=-1.8 * reach, vmax=1.8 * reach, aspect="auto"
    )  # pale enough for text
    for row, ((_, trained_on), cells) in enumerate(table.items()):
        for column, name in enumerate(families):
            text = str(cells[name]).replace(" (", "\n(")
            axes.text(column, row, text, ha="center", va="center", fontsize=8)
            if name == trained_on:
                axes.add_patch(Rectangle((column - 0.48, row - 0.46), 0.96, 0.92, fill=False))
    # Names are the user's, and a $ in one starts no formula.
    axes.set_xticks(range(len(families)), list(map(printable, families)), parse_math=False)
    axes.set_yticks(range(len(table)), labels, parse_math=False)
    axes.set_xlabel("tested on")
    axes.set_title(printable(f"Predicted time over that of {against}"), fontsize=10, parse_math=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    write_atomically(path, picture.getvalue())
