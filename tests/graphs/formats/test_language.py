"""Reading language models. transformers and llama.cpp are the references."""

import json
import re
import sys
from dataclasses import replace

import gguf
import pytest

import placement as pl
from placement.graphs.formats.language.llama_cpp import run
from placement.graphs.formats.language.mixes import MIXES
from tests import llama_cpp, llama_cpp_models
from tests.gguf_files import Sizes, write_gguf
from tests.language_configs import CONFIGS, OTHERS, build, write_config


def cache_of(graph):
    return [op.state_bytes for op in graph.ops if op.type == "attention"]


@pytest.mark.parametrize("family", [*CONFIGS, *OTHERS])
def test_weights_and_cache_are_those_of_transformers(family, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    model = build(write_config(tmp_path, family))
    graph = pl.load_graph(tmp_path, dims={"context": 20, "prompt": 4, "batch": 3}, runtime="transformers")
    assert graph.weight_bytes == sum(tensor.nbytes for tensor in model.parameters())
    with torch.no_grad():
        cache = model(input_ids=torch.ones(3, 19, dtype=torch.long)).past_key_values

    def next_bytes(layer):
        """The next step adds one token to the keys and values that it keeps."""
        if (keys := getattr(layer, "keys", None)) is not None:
            return (keys.nbytes + layer.values.nbytes) // keys.shape[2] * (keys.shape[2] + 1)
        kept = (getattr(layer, name, {}) for name in ("conv_states", "recurrent_states"))
        return sum(tensor.nbytes for tensors in kept for tensor in tensors.values())

    held = [*map(next_bytes, cache.layers), 0, 0][:6]
    assert cache_of(graph) == held

    model.config.save_pretrained(tmp_path / "saved")  # with every key written out
    saved = pl.load_graph(tmp_path / "saved", dims=graph.source.dims, runtime="transformers")
    assert (saved.weight_bytes, cache_of(saved)) == (graph.weight_bytes, held)


def test_all_experts_count_as_memory_and_the_active_ones_as_work(tmp_path):
    graph = pl.load_graph(write_config(tmp_path, "mixtral"), weights="F16")
    experts = graph.ops[2]
    assert (len(graph), experts.name) == (14, "layer.0.experts")
    assert sum(graph.weights[name] for name in experts.weights) == 8 * 3 * 64 * 96 * 2
    assert experts.flops == pytest.approx(2 * 3 * 64 * 96 * 2, rel=0.01)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it_is_the_same_model(encoding, tmp_path):
    clean = write_config(tmp_path, "llama") / "config.json"
    text = json.dumps(json.loads(clean.read_text()), indent=2).replace("\n", "\r\n")
    (tmp_path / "my model.txt").write_bytes(text.encode(encoding))
    assert pl.load_graph(tmp_path / "my model.txt").weights == pl.load_graph(clean).weights


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": "llama9"}, {}, "does not know the architecture 'llama9'"),
        ({"model_type": "bert"}, {}, "no decoder with a cache"),
        ({"model_type": "phi3", "hidden_size": "64"}, {}, "transformers cannot lay out"),
        ({"model_type": "phi3", "num_hidden_layers": 10**6}, {}, "over the limit"),
        ({"quantization": {"group_size": 64, "bits": 4}}, {}, "quantised for MLX"),
        ({}, {"weights": "q4_0", "dims": {"context": 2049}}, "cuts a context of 2049 to the 2048"),
        ({"hidden_size": "64"}, {}, "'hidden_size' must be a whole number"),
        ({"vocab_size": None}, {}, "no 'vocab_size'"),
        ({"tie_word_embeddings": "false"}, {}, "must be of type bool"),
        ({"num_hidden_layers": 10**6}, {}, "over the limit"),
        ({"quantization_config": {"quant_method": "aqlm"}}, {}, "give the nearest --weights"),
        ({}, {"weights": "q4_km"}, "did you mean 'q4_k_m'"),
        ({}, {"weights": "q4_0", "runtime": "transformers"}, "transformers has no weights in q4_0"),
        ({}, {"cache": "f16"}, "keeps the cache in the model's f32"),
        ({}, {"cache": "q8_0"}, "multiple of 32"),
        ({}, {"dims": {"contxt": 8}}, "did you mean 'context'"),
        ({}, {"dims": {"batch": 0}}, "'batch' must be from 1"),
        ({}, {"dims": {"context": 8, "prompt": 9}}, "does not fit in a context of 8"),
    ],
)
def test_what_cannot_be_counted_is_refused_by_name(changes, options, message, tmp_path):
    with pytest.raises(pl.InputError, match=message):
        pl.load_graph(write_config(tmp_path, "llama", **changes), **options)


@pytest.mark.parametrize(
    ("settings", "matrix", "experts"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, 0.5 + 2.5 / 32, 2),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 0.5625, 2),
        ({"load_in_8bit": True}, 1, 2),
        ({"quant_method": "fp8"}, 1, 1),
    ],
)
def test_only_fp8_packs_the_fused_experts_of_transformers(settings, matrix, experts, tmp_path):
    weights = pl.load_graph(
        write_config(tmp_path, "mixtral", dtype="bfloat16", quantization_config=settings)
    ).weights
    assert weights["blk.0.attn_q.weight"] == pytest.approx(64 * 64 * matrix, 1e-3)
    assert weights["blk.0.ffn_up_exps.weight"] == pytest.approx(8 * 64 * 96 * experts, 1e-3)
    assert weights["output.weight"] == 300 * 64 * 2


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_fp8_takes_the_modules_that_transformers_converts(family, tmp_path):
    transformers = pytest.importorskip("transformers")
    from transformers.integrations import replace_with_fp8_linear

    skipped, settings = ["lm_head", "o_proj", "model.layers.3"], transformers.FineGrainedFP8Config()
    model = build(write_config(tmp_path, family, dtype="bfloat16"))
    model = replace_with_fp8_linear(model, skipped, settings, pre_quantized=True)
    listed = {"quant_method": "fp8", "modules_to_not_convert": skipped}
    graph = pl.load_graph(write_config(tmp_path, family, dtype="bfloat16", quantization_config=listed))
    sizes = (x.numel() * min(x.itemsize, 2) for name, x in model.named_parameters() if "scale" not in name)
    assert graph.weight_bytes == pytest.approx(sum(sizes), 2e-3)


def test_with_neither_runtime_an_unknown_model_says_what_to_install(tmp_path, monkeypatch):
    llama_cpp.hide(monkeypatch)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(pl.InputError, match=r"'phi3'.*pip install '.\[transformers\]'"):
        pl.load_graph(write_config(tmp_path, "phi3"))
    with pytest.raises(pl.InputError, match=r"'mamba' is counted by llama\.cpp; install"):
        pl.load_graph(write_gguf(tmp_path / "m.gguf", Sizes("mamba")))


@pytest.mark.skipif(not llama_cpp.free_mib(), reason=llama_cpp.HOW)
@pytest.mark.parametrize("architecture", [*llama_cpp_models.TODAY, "lfm2", "cohere2"])
def test_weights_and_cache_are_those_of_llama_cpp(architecture, tmp_path, monkeypatch):
    keys = (llama_cpp_models.TODAY | {"lfm2": llama_cpp_models.HYBRID}).get(architecture, {})
    path = llama_cpp_models.write_model(tmp_path / "m.gguf", architecture, keys, "Q8_0")
    words = ["-c", "65536", "-np", "2", "-fa", "on", "-ctk", "q8_0", "-ctv", "q8_0", "-dev", "Vulkan0"]
    counted = llama_cpp.count(path, words)

    def check():
        graph = pl.load_graph(path, dims={"context": 32768, "batch": 2}, cache="q8_0")
        on_host = graph.arrays.op_weight_bytes[0]
        ours = [
            size / llama_cpp.MIB
            for size in (on_host, graph.arrays.op_weight_bytes[1:].sum(), sum(cache_of(graph)))
        ]
        assert ours == pytest.approx(
            [counted["CPU"][0] + 0.5, *(x + 0.5 for x in counted["Vulkan0"][:2])], abs=0.6
        )
        assert counted["Vulkan0"][2] <= graph.arrays.op_working_bytes.max() / llama_cpp.MIB

    check()
    if architecture in llama_cpp_models.TODAY:  # from the header alone
        llama_cpp.hide(monkeypatch)
        check()


@pytest.mark.skipif(not llama_cpp.free_mib(), reason=llama_cpp.HOW)
def test_a_log_that_was_cut_short_is_not_counted(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "m.gguf", Sizes("gemma3", window=512))
    whole, calls = cache_of(pl.load_graph(path)), []

    def cut_at_first(*words, check):
        calls.append(done := run(*words, check=check))
        done.stderr = done.stderr.partition("   SWA KV cache")[0] if len(calls) == 1 else done.stderr
        return done

    monkeypatch.setattr("placement.graphs.formats.language.llama_cpp.run", cut_at_first)
    assert cache_of(pl.load_graph(path)) == whole and len(calls) == 2


def test_a_gguf_file_may_hold_every_type_of_tensor(tmp_path):
    for kind, (values, nbytes) in gguf.GGML_QUANT_SIZES.items():
        graph = pl.load_graph(write_gguf(tmp_path / "m.gguf", Sizes(layers=1, precision=kind.name)))
        assert graph.weights["blk.0.ffn_up.weight"] == 512 * 1536 // values * nbytes


def test_a_cache_that_is_not_f16_needs_room_for_a_copy_of_one_layer(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", Sizes(layers=2, kv_heads=8, head_width=128))
    plain, packed = (
        pl.load_graph(path, dims={"context": 32768, "batch": 8}, cache=x) for x in ("f16", "q8_0")
    )
    more = (packed.arrays.op_working_bytes - plain.arrays.op_working_bytes)[1:] / llama_cpp.MIB
    assert more == pytest.approx(1024, abs=3)


def test_shards_and_a_long_tokenizer_read_as_the_one_file(tmp_path):
    sizes = Sizes(experts=4, active=2, precision="Q4_K_M")
    whole = pl.load_graph(write_gguf(tmp_path / "whole.gguf", sizes))
    write_gguf(tmp_path / "m.gguf", sizes, words=3000, split_max_tensors=25)
    first, second, third = sorted(tmp_path.glob("m-*.gguf"))
    for shard in (first, third):
        graph = pl.load_graph(shard)
        assert (graph.name, graph.weights, cache_of(graph)) == ("m", whole.weights, cache_of(whole))
    second.unlink()
    with pytest.raises(pl.InputError, match=f"{second.name}' are missing"):
        pl.load_graph(first)
    with pytest.raises(pl.InputError, match="one of 3 shards"):
        pl.load_graph(first.rename(tmp_path / "renamed.gguf"))


def test_a_broken_or_unknown_gguf_file_is_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", Sizes(layers=1, vocabulary=64), words=2000)
    with pytest.raises(pl.InputError, match="has its own precision"):
        pl.load_graph(path, weights="q4_0")
    content = path.read_bytes()
    for length in (4, 30, 500, 10_000, len(content) - 64):
        path.write_bytes(content[:length])
        with pytest.raises(pl.InputError, match=r"m\.gguf: the GGUF file is cut short"):
            pl.load_graph(path)
    with pytest.raises(pl.InputError, match="architecture 'llama9' is counted by"):
        pl.load_graph(write_gguf(path, Sizes("llama9")))
    with pytest.raises(pl.InputError, match="weights is an option of a config"):
        pl.load_graph("family:cnn/test/0", weights="f16")


@pytest.mark.skipif(not llama_cpp.free_mib(), reason=llama_cpp.HOW)
@pytest.mark.parametrize("precision", ["q4_k_m", "q8_0", "q2_k"])
def test_a_config_predicts_what_llama_cpp_quantises(precision, tmp_path):
    sizes = replace(Sizes(), layers=8, width=256, heads=4, kv_heads=4, inner=288, vocabulary=512)
    llama_cpp.run(
        "llama-quantize", write_gguf(tmp_path / "a.gguf", sizes, filled=True), tmp_path / "b.gguf", precision
    )
    keys = {"num_hidden_layers": 8, "hidden_size": 256, "num_key_value_heads": 4, "intermediate_size": 288}
    config = write_config(tmp_path, "mistral", **keys, head_dim=64, vocab_size=512)
    real, estimate = pl.load_graph(tmp_path / "b.gguf"), pl.load_graph(config, weights=precision)
    assert estimate.weight_bytes == pytest.approx(real.weight_bytes, rel=0.01)
    assert estimate.fingerprint == real.fingerprint


@pytest.mark.skipif(not llama_cpp.free_mib(), reason=llama_cpp.HOW)
def test_a_config_is_sized_in_every_type_of_llama_quantize(tmp_path):
    sizes = Sizes(layers=32, width=4096, heads=32, kv_heads=8, head_width=128, inner=14336, vocabulary=128256)
    keys = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = write_config(
        tmp_path, "mistral", **keys, head_dim=128, intermediate_size=14336, vocab_size=128256
    )
    path, ours, theirs = write_gguf(tmp_path / "a.gguf", sizes), {}, {}
    for mix in MIXES:
        log = run("llama-quantize", "--dry-run", path, mix.replace("mxfp4", "mxfp4_moe")).stderr
        theirs[mix] = float(re.search(r"quant size *= *([\d.]+) MiB", log)[1])
        ours[mix] = pl.load_graph(config, weights=mix, runtime="llama.cpp").weight_bytes / llama_cpp.MIB
    assert ours == pytest.approx(theirs, rel=0.01)
