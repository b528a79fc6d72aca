"""The runnable models of the measured benchmarks, by short name."""

import sys
from pathlib import Path

import onnx

ZOO = ("two-tower-lstm", "two-tower-bert", "inception-v3", "resnet50", "bert-base")
CLASSIC_FOLDER = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
CLASSIC = tuple(sorted(path.stem.removeprefix("light_") for path in CLASSIC_FOLDER.glob("light_*.onnx")))
CLASSIC = tuple(f"onnx/{name}" for name in CLASSIC)
MINILM = "minilm"


def locate(name: str) -> tuple[str, dict[str, int]]:
    """What `load_graph` takes, and the model's dimensions. MiniLM is downloaded from Hugging Face."""
    if name in ZOO:
        return f"zoo:{name}", {}
    if name in CLASSIC:
        return str(CLASSIC_FOLDER / f"light_{name.removeprefix('onnx/')}.onnx"), {}
    if name != MINILM:
        return name, {}
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        sys.exit(f"MiniLM could not be downloaded: {error}")
    return path, {"batch_size": 1, "sequence_length": 128}


def file_name(name: str) -> str:
    return name.replace("/", "-")
