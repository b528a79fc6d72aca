"""The TpuGraphs file format and folder layout."""

import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from placement.graphs.support.errors import InputError
from placement.graphs.support.files import PathLike, check_version, naming, write_atomically
from placement.rank.archive import Archive, open_archive
from placement.rank.configs import MAX_OPCODE, TPUGRAPHS_COLUMNS, ConfigGraph
from placement.rank.settings import MAX_BYTES, SPLITS

VERSION = 1  # of the keys that our own files add; the dataset's files have none


def find_files(paths: Iterable[PathLike], split: str | None = None) -> list[Path]:
    """The files named, and those under the folders named.

    Where a folder holds train, valid or test folders, only those of `split` count; all do with None.
    """
    found = []
    for path in map(Path, paths):
        with naming(path):
            if not path.is_dir():
                path.stat()
                found.append(path)
                continue
            files = [file for file in sorted(path.rglob("*.npz")) if not file.name.startswith(".")]
            if split is not None:
                others = set(SPLITS) - {split}
                files = [file for file in files if file.parent == path or file.parent.name not in others]
            if not files:
                raise InputError(
                    "the folder has no .npz files" + (f" for the {split} split" if split else "")
                )
            found += files
    return list({file.resolve(): file for file in found}.values())


def load_configs(
    path: PathLike, *, max_bytes: int = MAX_BYTES, sample_bytes: int | None = None, seed: int = 0
) -> ConfigGraph:
    """Read a tile or layout file that inflates to at most `max_bytes`.

    Configurations that would take more than `sample_bytes` of memory are sampled while they stream by.
    """
    with open_archive(path, max_bytes) as archive:
        if "version" in archive:
            check_version(archive.read("version").tolist(), VERSION, "ranking data file")
        nodes, _ = _shape(archive, "node_feat", ("nodes", "columns"))
        _shape(archive, "node_opcode", (nodes,))
        edges = _read_edges(archive, nodes)
        config_nodes = None
        dtype: np.dtype
        if "config_feat" in archive:
            key, dtype = "config_feat", np.dtype(np.float32)
            shape = _shape(archive, key, ("configurations", "columns"))
        else:
            key, dtype = "node_config_feat", np.dtype(np.int8)
            shape = _shape(archive, key, ("configurations", "configurable nodes", "columns"))
            _shape(archive, "node_config_ids", (shape[1],))
            config_nodes = _read_indices(archive, "node_config_ids", nodes)
            if len(np.unique(config_nodes)) < len(config_nodes):
                raise InputError("'node_config_ids' names a node twice")
        runtimes = _read_runtimes(archive, shape[0], normalised=config_nodes is None)
        rows = _sample_rows(shape[0], math.prod(shape[1:]) * dtype.itemsize, sample_bytes, seed)
        return ConfigGraph(
            name=str(path),
            node_features=_converted(archive.read("node_feat"), np.dtype(np.float32), "node_feat"),
            opcodes=_read_indices(archive, "node_opcode", MAX_OPCODE + 1),
            edges=edges,
            configs=_read_rows(archive, key, rows, dtype),
            config_nodes=config_nodes,
            runtimes=None if runtimes is None else runtimes[rows],
            columns=archive.text("columns") if "columns" in archive else TPUGRAPHS_COLUMNS,
        )


def _shape(archive: Archive, key: str, wanted: tuple[int | str, ...]) -> tuple[int, ...]:
    """A size that is given by name may be anything above 0."""
    shape = archive.shape(key)
    fits = (
        size > 0 if isinstance(want, str) else size == want for size, want in zip(shape, wanted, strict=False)
    )
    if len(shape) != len(wanted) or not all(fits):
        raise InputError(f"{key!r} has the shape {shape}, and needs ({', '.join(map(str, wanted))})")
    return shape


def _read_indices(archive: Archive, key: str, limit: int) -> np.ndarray:
    values = archive.read(key)
    outside = ~((values >= 0) & (values < limit))
    if outside.any():
        raise InputError(f"{key!r} has the value {values[outside][0]}, out of the range 0 to {limit - 1}")
    return _converted(values, np.dtype(np.int64), key)


def _read_edges(archive: Archive, nodes: int) -> np.ndarray:
    if math.prod(archive.shape("edge_index")) > 0:
        _shape(archive, "edge_index", ("edges", 2))
    return _read_indices(archive, "edge_index", nodes).reshape(-1, 2)


def _read_runtimes(archive: Archive, count: int, normalised: bool) -> np.ndarray | None:
    keys = ["config_runtime", "config_runtime_normalizers"][: 1 + normalised]
    for key in keys:
        _shape(archive, key, (count,))
    parts = [archive.read(key).astype(np.float64) for key in keys]
    if not parts[0].any():
        return None
    for key, values in zip(keys, parts, strict=True):
        if len(bad := np.flatnonzero(~((values > 0) & (values < np.inf)))):
            raise InputError(
                f"{key!r} is {values[bad[0]]:g} in row {bad[0]}; times must be finite and above 0"
            )
    return parts[0] / parts[1] if normalised else parts[0]


def _sample_rows(count: int, row_bytes: int, sample_bytes: int | None, seed: int) -> np.ndarray:
    kept = count if sample_bytes is None else max(2, sample_bytes // row_bytes)
    if kept >= count:
        return np.arange(count)
    others = np.random.default_rng(seed).choice(count - 1, kept - 1, replace=False) + 1
    return np.sort(np.append(others, 0))  # the first is what the network compares the rest with


def _read_rows(archive: Archive, key: str, rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    kept = np.empty((len(rows), *archive.shape(key)[1:]), dtype)
    start = 0
    for block in archive.blocks(key):
        low, high = np.searchsorted(rows, [start, start + len(block)])
        kept[low:high] = _converted(block[rows[low:high] - start], dtype, key)
        start += len(block)
    return kept


def _converted(values: np.ndarray, dtype: np.dtype, key: str) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        result = values.astype(dtype, order="C")
    if dtype.kind == "f":
        if not np.isfinite(result).all():
            raise InputError(f"{key!r} has values that are not finite numbers")
    elif (lost := result != values).any():
        wanted = "whole numbers from -128 to 127" if dtype.itemsize == 1 else "whole numbers"
        raise InputError(f"{key!r} must hold {wanted}, and has {values[lost][0]}")
    return result


def save_configs(graph: ConfigGraph, path: PathLike, normalisers: np.ndarray | None = None) -> None:
    """Write the dataset's format, whose runtimes are whole nanoseconds. A tile file needs `normalisers`."""
    runtimes = np.zeros(len(graph)) if graph.runtimes is None else graph.runtimes
    arrays: dict[str, Any] = {
        "version": np.array(VERSION),
        "columns": np.array(graph.columns),
        "node_feat": graph.node_features.astype(np.float32),
        "node_opcode": graph.opcodes.astype(np.uint8),
        "edge_index": graph.edges.astype(np.int64),
        "config_runtime": np.rint(runtimes).astype(np.int64),
    }
    if graph.config_nodes is None:
        if normalisers is None:
            raise InputError("a tile file needs a normaliser for each runtime")
        arrays["config_feat"] = graph.configs.astype(np.float32)
        arrays["config_runtime_normalizers"] = np.rint(normalisers).astype(np.int64)
    else:
        arrays["node_config_feat"] = graph.configs.astype(np.float32)
        arrays["node_config_ids"] = graph.config_nodes.astype(np.int64)
        arrays["node_splits"] = np.array([[0, len(graph.opcodes)]])
    packed = io.BytesIO()
    np.savez_compressed(packed, **arrays)
    write_atomically(path, packed.getvalue())


def kaggle_id(graph: ConfigGraph) -> str:
    """From the file's folders. One that is outside the dataset's layout counts as xla, default search."""
    path = Path(graph.name).absolute()
    depth, collection = (1, ["xla"]) if graph.kind == "tile" else (2, ["xla", "default"])
    folders = path.parts[: -2 if path.parent.name in SPLITS else -1]
    if folders[-depth - 1 : -depth] == (graph.kind,):
        collection = list(folders[-depth:])
    return ":".join([graph.kind, *collection, path.stem])
