"""StableHLO as the tuner keeps it: portable, and with made-up values in place of the user's arrays."""

import json
import math
import re
from collections.abc import Mapping

import numpy as np

from placement.graphs.support.errors import InputError

_NAMES = {"i1": "bool", "bf16": "bfloat16", "complex<f32>": "complex64", "complex<f64>": "complex128"}
_FAMILIES = {"f": "float", "i": "int", "ui": "uint"}

# MLIR prints a short array as a nested list, a long one in hexadecimal, and one number repeated as a scalar.
_ARRAY = re.compile(
    r'(?P<op>stablehlo\.constant .*?)dense<(?P<values>"0x[^"]*"|\[[^>]*)>'
    r" : (?P<type>tensor<(?P<shape>(?:\d+x)*)(?P<dtype>\w+(?:<\w+>)?)>)"
)
_NUMBER = r"\(?[-+]?(?:0x[0-9A-F]+|\d[\d.]*(?:[eE][-+]?\d+)?|inf|nan|true|false)\)?"
_PRINTED_ARRAY = re.compile(
    rf"0x[0-9A-F]{{20,}}|[0-9A-F]{{64,}}|(?<![\w.]){_NUMBER}(?:[]}} ]*, [\[{{ ]*{_NUMBER})+"
)


def numpy_type(spelling: str) -> np.dtype:
    """From StableHLO's name of a type."""
    import ml_dtypes  # noqa: F401 (teaches NumPy the names of bfloat16 and the narrow types)

    name = _NAMES.get(spelling, "")
    if not name and (parts := re.fullmatch(r"(f|i|ui)(\d+)(E\w+)?", spelling)):
        name = _FAMILIES[parts[1]] + parts[2] + (f"_{parts[3].lower()}" if parts[3] else "")
    try:
        return np.dtype(name)
    except TypeError:
        raise InputError(f"no values can be made for an array of type {spelling!r}") from None


def portable(text: str) -> bytes:
    from jax.extend.mlir import serialize_portable_artifact
    from jaxlib.mlir.dialects import stablehlo

    # In this form, a compiler that is weeks older or years newer can read the program too.
    age = stablehlo.StablehloCompatibilityRequirement.WEEK_4
    version = stablehlo.get_version_from_compatibility_requirement(age)
    return bytes(serialize_portable_artifact(text, version, True))


def as_text(module: bytes) -> str:
    from jax.extend.mlir import deserialize_portable_artifact
    from jax.interpreters.mlir import make_ir_context

    with make_ir_context():
        return str(deserialize_portable_artifact(module))


def without_printed_arrays(message: str) -> str:
    """A compiler's errors quote the program, constants included."""
    return _PRINTED_ARRAY.sub("...", message)


def with_stand_ins(modules: Mapping[str, bytes]) -> dict[str, bytes]:
    """The variants of one program, the default first, with made-up values in every constant array.

    The arrays stay constants, so that the compiler treats them as it does in the job. A variant with other
    arrays than the default's is left out, since on made-up values it would compute something else.
    """
    seeds: dict[tuple[str, str], int] = {}
    replaced: dict[str, bytes] = {}
    for name, module in modules.items():
        text = as_text(module)
        found = dict.fromkeys(map(_identity, _ARRAY.finditer(text)))
        if not replaced:
            seeds = {identity: seed for seed, identity in enumerate(found)}
        if found.keys() == seeds.keys():
            replaced[name] = portable(_replace_arrays(text, seeds)) if seeds else module
    return replaced


def _identity(array: re.Match[str]) -> tuple[str, str]:
    """The same in any shape."""
    return array["dtype"], re.sub(r"[][ ]", "", array["values"])


def _replace_arrays(text: str, seeds: Mapping[tuple[str, str], int]) -> str:
    def replacement(array: re.Match[str]) -> str:
        shape = [int(size) for size in array["shape"].split("x")[:-1]]
        dtype, rng = numpy_type(array["dtype"]), np.random.default_rng([1, seeds[_identity(array)]])
        if dtype == np.bool_:
            values = json.dumps((rng.random(shape) < 0.5).tolist())
        else:
            like = _integers_like if array["dtype"].startswith(("i", "ui")) else _floats_like
            made = like(_read(array["values"], dtype), math.prod(shape), dtype, rng)
            values = f'"0x{made.astype(dtype).tobytes().hex()}"'
        return f"{array['op']}dense<{values}> : {array['type']}"

    return _ARRAY.sub(replacement, text)


def _read(values: str, dtype: np.dtype) -> np.ndarray:
    """Flat and finite. A complex number gives both its parts."""
    if values.startswith('"'):
        read = np.frombuffer(bytes.fromhex(values[3:-1]), dtype)
        numbers = (read.view(read.real.dtype) if dtype.kind == "c" else read).astype(np.float64)
    else:  # a list spells NaN and the infinities in hexadecimal
        numbers = np.array([float(word) for word in re.findall(r"[^][(), ]+", values) if "x" not in word])
    return numbers[np.isfinite(numbers)]


def _integers_like(real: np.ndarray, count: int, dtype: np.dtype, rng: np.random.Generator) -> np.ndarray:
    """Indices stay within their table, and sorted or distinct if they were. Divisors stay above zero."""
    made = int(real.min() > 0) + np.arange(count) * len(np.unique(real)) // count
    return made if (np.diff(real) >= 0).all() else rng.permutation(made)


def _floats_like(real: np.ndarray, count: int, dtype: np.dtype, rng: np.random.Generator) -> np.ndarray:
    """Of about their size, so that a deep network stays finite, and positive if they were, for roots."""
    import ml_dtypes

    sizes = np.abs(real[real != 0])
    size = 2.0 ** np.round(np.median(np.log2(sizes))) if len(sizes) else 1.0
    size = min(size, math.sqrt(float(ml_dtypes.finfo(dtype).max)))  # a mask may hold the largest number
    made = size * rng.uniform(0.5, 1.5, count)
    if dtype.kind == "c":
        return made * np.exp(2j * np.pi * rng.random(count))
    return made * rng.choice([-1, 1], count) if (real < 0).any() else made
