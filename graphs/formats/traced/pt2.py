"""Reading a file of `torch.export.save` without the parts of `torch.export.load` that run its code.

That function unpickles without limits, evaluates shape expressions and guards as Python, and loads compiled
libraries. Here the archive is checked first, and only its graph and plain tensors are handed to PyTorch.
"""

import ast
import io
import json
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from shutil import copyfileobj
from typing import Any

import torch
from torch.utils import _pytree as pytree

from placement.graphs.formats.traced.failures import describe_failure
from placement.graphs.support.errors import InputError, unknown

GRAPH, EXAMPLES = "models/model.json", "data/sample_inputs/model.pt"
TABLES = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
HEADERS = ("archive_format", "archive_version", "byteorder", ".data/version", ".data/serialization_id")
ADVICE = (
    "if you trust the file, load it with torch.export.load in a function, and name that as file.py:function"
)
SHAPE_FUNCTIONS = {"Symbol", "Integer", "Float", "Rational", "Add", "Mul", "Pow", "Mod", "Max", "Min", "Abs"}
SHAPE_FUNCTIONS |= {"FloorDiv", "CeilDiv", "CleanDiv", "PythonMod", "IntTrueDiv", "ToFloat", "TruncToInt"}
SHAPE_FUNCTIONS |= {
    "Equality",
    "Unequality",
    "LessThan",
    "GreaterThan",
    "StrictLessThan",
    "StrictGreaterThan",
}
SHAPE_FUNCTIONS |= {"And", "Or", "Not", "Eq", "Ne", "FloorToInt", "CeilToInt", "FloatTrueDiv"}


def read_pt2(path: str) -> torch.export.ExportedProgram:
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _copy_checked(path, checked := Path(folder) / "model.pt2")
            from torch.export.pt2_archive._package import load_pt2

            exported = load_pt2(str(checked)).exported_programs["model"]
    except (InputError, OSError):
        raise
    except Exception as error:
        raise InputError(f"not a readable .pt2 file: {describe_failure(error)}") from error
    _part_hollow_tensors(exported)
    return exported


def _copy_checked(path: str, target: Path) -> None:
    """A new archive, so that PyTorch reads exactly what was checked."""
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(target, "w") as copy:
        entries = {entry.filename.partition("/")[2]: entry for entry in source.infolist()}
        if not {GRAPH, *TABLES} <= entries.keys():
            raise InputError(f"it holds no exported program in the layout of PyTorch 2.9 or later; {ADVICE}")
        graph = json.loads(source.read(entries[GRAPH]))
        _check_graph(graph)
        graph["guards_code"] = []  # shapes are checked by name on each call instead
        written = {GRAPH: json.dumps(graph).encode(), EXAMPLES: source.read(entries[EXAMPLES])}
        _check_examples(written[EXAMPLES])
        copied = [name for name in HEADERS if name in entries]
        for table in TABLES:
            written[table] = source.read(entries[table])
            copied += [f"{table.rpartition('/')[0]}/{name}" for name in _payloads(json.loads(written[table]))]
        for name, content in written.items():
            copy.writestr(f"model/{name}", content)
        for name in dict.fromkeys(copied):
            with source.open(entries[name]) as old, copy.open(f"model/{name}", "w", force_zip64=True) as new:
                copyfileobj(old, new)


def _part_hollow_tensors(exported: torch.export.ExportedProgram) -> None:
    """The file stores all meta tensors as one, which would make them look tied."""
    for table in (exported.state_dict, exported.constants):
        for name, tensor in list(table.items()):
            if tensor.is_meta:
                own = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                table[name] = (
                    torch.nn.Parameter(own, False) if isinstance(tensor, torch.nn.Parameter) else own
                )


def _payloads(table: Any) -> Iterator[str]:
    for name, payload in table["config"].items():
        if payload["use_pickle"] or not re.fullmatch(r"(weight|tensor)_\d+", payload["path_name"]):
            raise InputError(f"{name!r} is stored as a pickle, which could run any code; {ADVICE}")
        yield payload["path_name"]


def _check_examples(pickled: bytes) -> None:
    """PyTorch tries its restricted unpickler first, and only on failure the unsafe one."""
    try:
        if pickled:
            torch.load(io.BytesIO(pickled), weights_only=True)
    except Exception as error:
        raise InputError(
            f"its example inputs are not plain tensors on this machine's devices; {ADVICE}"
        ) from error


def _check_graph(part: Any, key: str = "") -> None:
    """Names become Python source, shape expressions are evaluated, and tree types can import modules."""
    if isinstance(part, dict):
        for inner, value in part.items():
            if inner != "metadata":
                _check_graph(value, inner)
    elif isinstance(part, list):
        for value in part:
            _check_graph(value, key)
    elif not isinstance(part, str):
        return
    elif (
        (key in ("name", "as_name", "forward_arg_names") and not re.fullmatch(r"\w*", part))
        or (
            key in ("parameter_name", "buffer_name", "tensor_constant_name", "fqn")
            and re.search(r"[\"'\\\n]", part)
        )
        or (key == "expr_str" and not _is_arithmetic(part))
        or (key in ("in_spec", "out_spec") and re.search("default_factory_module|__enum__", part))
    ):
        raise InputError(f"its graph holds {part[:60]!r} where PyTorch would run it as code; {ADVICE}")


def _is_arithmetic(text: str) -> bool:
    def allowed(node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id in SHAPE_FUNCTIONS or bool(re.fullmatch(r"[a-z]{1,3}\d+|true|false", node.id))
        if isinstance(node, ast.Constant):
            return not isinstance(node.value, str | bytes) or bool(
                re.fullmatch(r"[a-z]{0,3}[-+.e\d]+", str(node.value))
            )
        return isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp | ast.Compare) or not isinstance(
            node, ast.expr
        )

    return all(map(allowed, ast.walk(ast.parse(text, mode="eval"))))


def example_for(
    exported: torch.export.ExportedProgram, dims: Mapping[str, int], default_dims: Mapping[str, int]
) -> tuple[tuple[tuple[Any, ...], dict[str, Any]], dict[str, int], tuple[str, ...]]:
    """Arguments of fixed shapes, the sizes of the symbolic dimensions, and notes.

    A symbolic dimension is called INPUT.AXIS. Unless it is given, it keeps the stored example's size.
    """
    specs = zip(
        exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True
    )
    nodes = [node for node, spec in specs if spec.kind.name == "USER_INPUT"]
    symbols = _symbols(nodes)
    for name in dims:
        if name not in symbols:
            raise InputError(
                unknown("dimension", name, symbols) if symbols else f"it has no dimension {name!r}"
            )
    given = {
        symbols[name].expr: size for name, size in (*default_dims.items(), *dims.items()) if name in symbols
    }
    sizes = {name: given.get(symbol.expr, symbol.hint) for name, symbol in symbols.items()}
    for name, size in sizes.items():
        if size not in (allowed := exported.range_constraints[symbols[name].expr]) and size != 1:
            raise InputError(f"{name} was exported for sizes {allowed.lower} to {allowed.upper}, not {size}")
    chosen = {symbols[name].expr: size for name, size in sizes.items()}
    stored = pytree.tree_leaves(exported.example_inputs) if exported.example_inputs else [None] * len(nodes)
    leaves = [_example(node, value, chosen) for node, value in zip(nodes, stored, strict=True)]
    call = pytree.tree_unflatten(leaves, exported.call_spec.in_spec)
    kept = ", ".join(f"{name}={size}" for name, size in sizes.items() if symbols[name].expr not in given)
    notes = (f"planning for the stored example's {kept}; give other sizes with --dim",) if kept else ()
    return call, sizes, notes


def _symbols(inputs: Sequence[torch.fx.Node]) -> dict[str, Any]:
    """The symbolic dimensions, as INPUT.AXIS."""
    return {
        f"{node.name}.{axis}": size.node
        for node in inputs
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ()))
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
    }


def _example(node: torch.fx.Node, stored: Any, sizes: Mapping[Any, int]) -> Any:
    """The stored value of an input, repeated or cut to the `sizes` of its symbols."""
    if not isinstance(value := node.meta.get("val"), torch.Tensor):
        return value if stored is None else stored
    shape = torch.Size(n if isinstance(n, int) else int(n.node.expr.subs(sizes)) for n in value.shape)
    if stored is None or not stored.numel():
        return torch.ones(shape, dtype=value.dtype, device=value.device)
    return stored.flatten()[torch.arange(shape.numel()) % stored.numel()].reshape(shape)
