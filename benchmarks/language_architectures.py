"""Weights and cache against llama.cpp's own count, for a small model of each architecture."""

import tempfile
from pathlib import Path

import gguf

import placement as pl
from benchmarks.common import print_table
from benchmarks.language_models import like_real_gpus
from tests import llama_cpp
from tests.llama_cpp_models import EXPERTS, HYBRID, LATENT, TODAY, write_model

CONTEXT = 32768
WORDS = ["-c", str(CONTEXT), "-fa", "on", "-dev", "Vulkan0"]


def counted_model(path: Path, architecture: str, env: dict) -> dict | None:
    """llama.cpp's count for the first set of keys that it takes."""
    for keys in (
        [TODAY[architecture]] if architecture in TODAY else [{}, EXPERTS | HYBRID, EXPERTS, EXPERTS | LATENT]
    ):
        try:
            counted = llama_cpp.count(write_model(path, architecture, keys), WORDS, env)
        except AssertionError:
            continue
        return counted if "Vulkan0" in counted and counted["Vulkan0"][1] else None  # an encoder has no cache
    return None


def main() -> None:
    errors, working, refused = {}, {}, []
    with tempfile.TemporaryDirectory() as name:
        env, path = like_real_gpus(Path(name)) | {"GGML_NO_BACKTRACE": "1"}, Path(name) / "model.gguf"
        for architecture in gguf.MODEL_ARCH_NAMES.values():
            if (counted := counted_model(path, architecture, env)) is None:
                continue
            try:
                g = pl.load_graph(path, dims={"context": CONTEXT}).arrays
            except pl.InputError as error:
                refused.append(f"{architecture}: {error}")
                continue
            ours = g.op_weight_bytes.sum() / llama_cpp.MIB, g.state_bytes.sum() / llama_cpp.MIB
            theirs = [sum(row[column] for row in counted.values()) for column in (0, 1)]
            # Each of its two devices rounds down to a MiB.
            errors[architecture] = max(
                max(b - a, a - b - 2, 0) / b for a, b in zip(ours, theirs, strict=True)
            )
            working[architecture] = counted["Vulkan0"][2] * llama_cpp.MIB / g.op_working_bytes.max()
    rows = [
        ("Architectures", len(errors)),
        ("Refused", "; ".join(refused) or 0),
        (
            "Weights or cache off by more than 1%",
            ", ".join(f"{x} ({e:.0%})" for x, e in errors.items() if e > 0.01) or 0,
        ),
        (
            "Working memory above the planned",
            ", ".join(f"{x} ({r:.2f}x)" for x, r in working.items() if r > 1) or 0,
        ),
    ]
    print_table(("By llama.cpp's count", ""), rows)


if __name__ == "__main__":
    main()
