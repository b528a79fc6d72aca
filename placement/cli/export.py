"""Write a placed model as files that run without this package.

targets:
  openvino    IR, an affinity map and a loader, from an ONNX or IR model
  onnx        a file for each stage, a manifest and a runner, from an ONNX model
  device-map  a device_map for accelerate, from a PyTorch model or a config.json
  llama.cpp   the arguments of llama-server, from a GGUF file or a config.json

examples:
  placement export model.onnx plan.json --to openvino -o deployed
  placement export model.onnx plan.json --to onnx -o deployed
  placement export model.gguf plan.json --to llama.cpp -o deployed
  python deployed/placed_model.py inputs.npz outputs.npz
"""

import argparse
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from placement.cli import options
from placement.cli.loading import load_graph_and_plan
from placement.cli.terminal import note, say, say_json
from placement.graphs.support.errors import InputError, some
from placement.graphs.support.text import format_seconds

if TYPE_CHECKING:
    from placement.graphs.formats.language.blocks import LanguageGraph

TARGETS = ("openvino", "onnx", "device-map", "llama.cpp")


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_plan(parser)
    parser.add_argument("--to", required=True, type=str.lower, choices=TARGETS, help="the target")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder to write into")
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from placement.graphs.formats.language.blocks import LanguageGraph

    graph, cluster, plan = load_graph_and_plan(args)
    if isinstance(graph, LanguageGraph):
        from placement.export.language import export_language_model

        graph, facts = export_language_model(graph, cluster, plan, args.to, args.output)
        token, first = facts["predicted_token_seconds"], facts["predicted_first_token_seconds"]
        rate = f"{graph.serving.batch / token:.3g} tokens a second, {format_seconds(first)} to the first"
        facts["notes"].append(f"wrote {some(facts['files'])} in {args.output}; predicted: {rate}")
        lines = [_server_command(graph, facts) if "arguments" in facts else _loading_code(graph, args.output)]
    elif args.to == "llama.cpp":
        raise InputError(f"llama.cpp needs a GGUF file or a config.json, which {graph.name} is not")
    elif args.to == "device-map":
        from placement.export.device_map import export_device_map

        facts = export_device_map(graph, cluster, plan, args.output)
        lines = [f"{key.replace('_', ' ')}: {value}" for key, value in facts.items() if key != "notes"]
    else:
        from placement.export.files import SCRIPT, export

        facts = export(graph, cluster, plan, args.to, args.output)
        lines = [
            f"wrote {some(facts['files'], 8)} in {args.output}",
            f"they need: pip install {' '.join(facts['needs'])}",
            f"next: python {shlex.quote(str(Path(args.output) / SCRIPT.name))}",
        ]
    for remark in facts.get("notes", ()):
        note(f"note: {remark}")
    if args.json:
        say_json({"target": args.to, "folder": args.output, **facts})
    else:
        say("\n".join(lines))
    return 0


def _server_command(graph: "LanguageGraph", facts: Mapping[str, Any]) -> str:
    from placement.cli.summary import quoted
    from placement.graphs.formats.language.gguf_names import first_shard

    file = "MODEL.gguf" if graph.model.stored is None else first_shard(graph.model.origin)
    return quoted(["llama-server", "-m", file, *facts["arguments"]])


def _loading_code(graph: "LanguageGraph", folder: str) -> str:
    from placement.export.device_map.files import MAP
    from placement.graphs.formats.language.precision import FLOATS

    model, serving = graph.model, graph.serving
    words = [
        repr(model.repository or str(Path(model.origin).parent)),
        "device_map=device_map",
        f"dtype={FLOATS[serving.cache]!r}",
    ]
    if serving.weights in ("fp8", "mxfp4") and serving.weights != model.precision:
        words.append(
            f"quantization_config={'FineGrainedFP8' if serving.weights == 'fp8' else 'Mxfp4'}Config()"
        )
    elif serving.weights not in (*FLOATS, model.precision):
        words.append(f"quantization_config=BitsAndBytesConfig(load_in_{str(serving.weights)[-1]}bit=True)")
    return (
        f"device_map = json.load(open({str(Path(folder) / MAP)!r}))\n"
        f"model = {model.loader}.from_pretrained({', '.join(words)})"
    )
