"""place_model on transformers models: the split model generates the unsplit one's tokens."""

import numpy as np
import pytest
import torch

import placement as pl
from tests import torch_models
from tests.language_configs import build, write_config
from tests.pretend_gpus import PretendGpus, device_of

transformers = pytest.importorskip("transformers")

GREEDY = {"max_new_tokens": 4, "do_sample": False}


def two_devices(model, share, targets=("cpu", "cpu"), cores=((), ())):
    memory = share * sum(tensor.nbytes for tensor in model.parameters())
    described = zip("AB", targets, cores, strict=True)
    return pl.Cluster(
        [pl.Device(x, backend="torch", target=t, cores=c, memory=memory, reserve=0) for x, t, c in described]
    )


def from_hub(kind, name):
    try:
        return kind.from_pretrained(name, dtype=torch.float32).eval()
    except OSError as error:
        pytest.skip(f"cannot fetch {name}: {error}")


def small_whisper():
    sizes = {
        "d_model": 64,
        "encoder_ffn_dim": 256,
        "decoder_ffn_dim": 256,
        "num_mel_bins": 8,
        "vocab_size": 99,
    }
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_source_positions": 10}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = transformers.WhisperConfig(**sizes, **tokens, begin_suppress_tokens=None)
    return transformers.WhisperForConditionalGeneration(config), torch.randn(1, 8, 20)


@pytest.mark.parametrize("family", ["gemma2", "gemma4_text", "whisper", "t5"])
def test_layers_and_their_caches_sit_on_the_planned_gpus(family, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    torch.manual_seed(0)
    if family == "whisper":
        model, prompt = small_whisper()
    elif family == "t5":
        config = transformers.T5Config(
            vocab_size=99, d_model=64, d_kv=8, d_ff=256, num_layers=3, decoder_start_token_id=0
        )
        model, prompt = transformers.T5ForConditionalGeneration(config), torch_models.IDS
    else:
        model, prompt = build(write_config(tmp_path, family)), torch_models.IDS
    expected = model.eval().generate(prompt, **GREEDY, return_dict_in_generate=True, output_logits=True)
    cluster = two_devices(model, 0.9, ("cuda:0", "cuda:1"))
    with PretendGpus():
        placed = pl.place_model(model, cluster=cluster, dims={"context": 16})
        made = placed.generate(prompt, **GREEDY, return_dict_in_generate=True, output_logits=True)
    torch.testing.assert_close(made["logits"], expected["logits"])
    cache = getattr(made["past_key_values"], "self_attention_cache", made["past_key_values"])
    planned = ["AB".index(placed.plan.devices[op.name]) for op in placed.graph.ops if op.state_bytes]
    assert set(placed.plan.devices.values()) == {"A", "B"}
    assert (
        family == "whisper"
        or [device_of(layer.keys).index for layer in cache.layers[: len(planned)]] == planned
    )
    assert {device_of(tensor).type for tensor in model.parameters()} == {"cpu"}  # the user's is left alone


def test_a_recurrent_layer_keeps_a_state_that_does_not_grow(tmp_path):
    model, ids = build(write_config(tmp_path, "qwen3_5_text")), torch_models.IDS
    short, long = (
        pl.place_model(model, cluster=two_devices(model, 9), dims={"context": x}) for x in (16, 32)
    )
    growth = [
        b.state_bytes / a.state_bytes
        for a, b in zip(short.graph.ops, long.graph.ops, strict=True)
        if a.state_bytes
    ]
    assert growth == [1, 1, 1, 2, 1, 1]
    assert short.generate(ids, **GREEDY).tolist() == model.generate(ids, **GREEDY).tolist()


def test_the_context_is_what_fits_and_a_saved_plan_keeps_it(tmp_path):
    model, ids = build(write_config(tmp_path, "llama")), torch_models.IDS
    with pytest.warns(UserWarning, match="room for a context of 64 tokens, not 2048"):
        placed = pl.place_model(model, ids, cluster=two_devices(model, 0.99))
    torch.testing.assert_close(placed(ids).logits, model(ids).logits)
    placed.plan.save(tmp_path / "plan.json")
    again = pl.place_model(model, plan=tmp_path / "plan.json")
    beams = GREEDY | {"num_beams": 2}
    assert again.generate(input_ids=ids, **beams).tolist() == model.generate(ids, **beams).tolist()
    with pytest.raises(pl.InputError, match="context of 1 x 66 tokens"):
        again.generate(ids, max_new_tokens=60)
    with pytest.raises(pl.InfeasibleError, match="does not fit"):
        pl.place_model(model, cluster=two_devices(model, 0.99), dims={"context": 2048})


def test_a_model_that_was_traced_without_its_cache_can_still_generate():
    model, args, kwargs = torch_models.distilgpt2()
    cluster = pl.Cluster([pl.Device("A", backend="torch")])
    plan = pl.Plan([pl.Stage("A", tuple(pl.trace(model, args, kwargs).position))])
    placed = pl.place_model(model, args, kwargs, cluster=cluster, plan=plan)
    with pytest.warns(UserWarning, match="placed again"):
        assert placed.generate(*args, **GREEDY).tolist() == model.generate(*args, **GREEDY).tolist()


def test_smollm2_on_two_cores_that_each_hold_a_part():
    model = from_hub(transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct")
    placed = pl.place_model(model, cluster=two_devices(model, 0.6, cores=((0,), (0,))), dims={"context": 256})
    assert set(placed.plan.devices.values()) == {"A", "B"}
    for prompt in ([[504, 3575, 282, 4649, 314]], [list(range(1000, 1040))]):
        ids = torch.tensor(prompt)
        assert placed.generate(ids, **GREEDY).tolist() == model.generate(ids, **GREEDY).tolist()


def test_whisper_tiny_on_two_devices_that_each_hold_a_part():
    model = from_hub(transformers.WhisperForConditionalGeneration, "openai/whisper-tiny")
    placed = pl.place_model(model, cluster=two_devices(model, 0.8))
    assert set(placed.plan.devices.values()) == {"A", "B"}
    tone = np.sin(np.arange(16000) ** 1.2 / 40)
    features = transformers.WhisperFeatureExtractor()(tone, sampling_rate=16000, return_tensors="pt")
    options = GREEDY | {"language": "en"}
    assert placed.generate(**features, **options).tolist() == model.generate(**features, **options).tolist()
