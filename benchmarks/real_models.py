"""The runnable models of the measured benchmarks by short name, and the command that places them."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import onnx

from benchmarks.common import ROOT, RUNS

ZOO = ("two-tower-lstm", "two-tower-bert", "inception-v3", "resnet50", "bert-base")
CLASSIC_FOLDER = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
CLASSIC = tuple(sorted(f"onnx/{path.stem.removeprefix('light_')}" for path in CLASSIC_FOLDER.glob("*.onnx")))
SENTENCE = {"batch_size": 1, "sequence_length": 128}
VOICE = "en/en_US/{0}/medium/en_US-{0}-medium.onnx"
# On Hugging Face: the repository, the file (None: it is exported here), and the usual sizes.
PUBLIC = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", SENTENCE),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", SENTENCE),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", None, SENTENCE),
    "reranker-int8": ("cross-encoder/ms-marco-MiniLM-L6-v2", None, SENTENCE),
    "e5-small": ("intfloat/e5-small-v2", None, SENTENCE),
    "minilm-l12": ("sentence-transformers/all-MiniLM-L12-v2", None, SENTENCE),
    "piper-ljspeech": ("rhasspy/piper-voices", VOICE.format("ljspeech"), {"batch_size": 1, "phonemes": 32}),
    "piper-john": ("rhasspy/piper-voices", VOICE.format("john"), {"batch_size": 1, "phonemes": 32}),
}


def locate(spec):
    """The files and sizes of `NAME`, `NAME+NAME`, or either with sizes, as in `minilm@batch_size=8`."""
    names, _, given = spec.partition("@")
    dims = {}
    for name in names.split("+"):
        dims |= PUBLIC[name][2] if name in PUBLIC else {}
    dims |= {key: int(size) for key, size in (pair.split("=") for pair in given.split(",") if pair)}
    return [_file_of(name) for name in names.split("+")], dims


def _file_of(name):
    if name in ZOO:
        return f"zoo:{name}"
    if name in CLASSIC:
        return str(CLASSIC_FOLDER / f"light_{name.removeprefix('onnx/')}.onnx")
    if name not in PUBLIC:
        return name
    repository, file, _ = PUBLIC[name]
    if not (path := RUNS / "models" / f"{name}.onnx").exists():
        from huggingface_hub import hf_hub_download

        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(hf_hub_download(repository, file), path) if file else _export(repository, path)
        except OSError as error:
            sys.exit(f"{repository} could not be downloaded: {error}")
    return str(path)


def _export(repository, path):
    import torch
    from transformers import AutoModel, AutoModelForSequenceClassification

    kind = AutoModelForSequenceClassification if repository.startswith("cross-encoder") else AutoModel
    model = kind.from_pretrained(repository, attn_implementation="eager")
    names = ["input_ids", "attention_mask", "token_type_ids"]

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return self.model(**dict(zip(names, inputs, strict=True)))[0]

    axes = {name: dict(enumerate(SENTENCE)) for name in names}
    example = tuple(torch.ones(2, 8, dtype=torch.int64) for _ in names)
    settings = {"input_names": names, "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(FirstOutput().eval(), example, path, dynamo=False, **settings)
    if path.stem.endswith("int8"):
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(path, path)


def dim_flags(dims):
    sizes = {name: "{}:{}".format(*size) if isinstance(size, tuple) else size for name, size in dims.items()}
    return [f"--dim={name}={size}" for name, size in sizes.items()]


def command(*words):
    """Run `placement` from this checkout, and return the seconds that it took."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "placement", *map(str, words)],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"placement {words[0]} failed: {done.stderr}")
    return time.perf_counter() - started


def empty_profile_cache():
    """Use a cache of the benchmarks' own, which keeps its compiled loops and loses its profiles."""
    os.environ["PLACEMENT_CACHE"] = str(RUNS / "cache")
    for folder in ("profiles", "measured"):
        shutil.rmtree(RUNS / "cache" / folder, ignore_errors=True)
