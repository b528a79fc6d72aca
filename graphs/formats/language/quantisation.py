"""What the `quantization_config` of a checkpoint means for its size."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from placement.graphs.formats.language.model import Packing
from placement.graphs.formats.language.precision import PACKINGS
from placement.graphs.support.errors import InputError

SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers")


@dataclass(frozen=True)
class Quantisation:
    precision: str | None  # None if the size is not known
    packing: Packing | None = None
    skipped: tuple[str, ...] = ()  # patterns of modules
    only_layers: bool = False  # it leaves image encoders alone


def read_quantisation(document: Mapping[str, Any], dtype: str) -> Quantisation:
    settings = document.get("quantization_config") or {}
    if not isinstance(settings, dict):
        raise InputError(f"'quantization_config' must be of type dict, not {settings!r}")
    if document.get("quantization"):  # MLX, which neither runtime loads
        return Quantisation(None)
    if not settings:
        return Quantisation(dtype)
    skipped: object = next(filter(None, map(settings.get, SKIP_LISTS)), [])
    if not isinstance(skipped, list) or not all(isinstance(name, str) for name in skipped):
        raise InputError(f"the modules that quantisation skips must be a list of names, not {skipped!r}")
    precision, packing = _packing(settings)
    return Quantisation(precision, packing, tuple(skipped), settings.get("quant_method") == "gptq")


def _packing(settings: Mapping[str, Any]) -> tuple[str | None, Packing | None]:
    method, bits = settings.get("quant_method", "bitsandbytes"), settings.get("bits")
    if method == "bitsandbytes" and settings.get("load_in_4bit"):
        return "int4", Packing(0.5 + 1 / 63) if settings.get("bnb_4bit_use_double_quant") else None
    if method == "bitsandbytes" and settings.get("load_in_8bit"):
        return "int8", None
    if method in ("gptq", "awq") and bits in (4, 8):
        group = settings.get("group_size", 128)  # each has a 16-bit scale and a zero; -1 is a whole row
        return f"int{bits}", Packing(bits / 8 + (2 + bits / 8) / (group if group in range(1, 1024) else 1024))
    if method == "fbgemm_fp8":
        return "fp8", replace(PACKINGS["fp8"], experts=False)
    return method if method in ("fp8", "mxfp4") else None, None
