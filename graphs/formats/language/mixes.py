"""The GGML type that llama-quantize gives each matrix, to size a model of which there is only a config."""

from dataclasses import dataclass

from placement.graphs.formats.language.model import OUTPUT, TOKENS, LanguageModel


@dataclass(frozen=True)
class Mix:
    """The type of most matrices, and of those that differ. TYPE:WHICH holds only for some layers."""

    most: str
    values: str = ""
    attention_output: str = ""
    down: str = ""
    head: str = "q6_k"
    embedding: str = ""
    queries_and_keys: str = ""
    up: str = ""


MIXES = {
    "q8_0": Mix("q8_0", head="q8_0"),
    "mxfp4": Mix("q8_0", head="q8_0"),  # and its experts in MXFP4
    **{kind: Mix(kind) for kind in ("q6_k", "q5_1", "q5_0", "q4_1", "q4_0")},
    "q5_k_m": Mix("q5_k", "q6_k:thirds", down="q6_k:thirds"),
    "q5_k_s": Mix("q5_k"),
    "q4_k_m": Mix("q4_k", "q6_k:thirds", down="q6_k:thirds"),
    "q4_k_s": Mix("q4_k", "q5_k:four", down="q5_k:eighth"),
    "iq4_nl": Mix("iq4_nl", "q5_k:grouped", down="q5_k:eighth"),
    "iq4_xs": Mix("iq4_xs", "q5_k:grouped", down="q5_k:eighth"),
    "q3_k_l": Mix("q3_k", "q5_k", "q5_k", "q5_k"),
    "q3_k_m": Mix("q3_k", "q4_k", "q4_k", "q5_k:sixteenth q4_k"),
    "q3_k_s": Mix("q3_k"),
    "iq3_m": Mix("iq3_s", "q4_k", "q4_k", "q4_k:eighth"),
    "iq3_s": Mix("iq3_s", "q4_k:grouped"),
    "iq3_xs": Mix("iq3_s", "q4_k:grouped", queries_and_keys="iq3_xxs", up="iq3_xxs:middle"),
    "iq3_xxs": Mix("iq3_xxs", "q4_k:grouped iq3_s", "iq3_s", "q4_k:eighth q3_k", "q5_k", "iq3_s", "iq2_s"),
    "q2_k": Mix("q2_k", "q4_k:grouped q3_k", "q3_k", "q3_k"),
    "q2_k_s": Mix("q2_k", "q4_k:grouped", down="q4_k:eighth"),
    "iq2_m": Mix("iq2_s", "q4_k:grouped iq3_s", "iq3_s", "iq3_s:eighth", "q5_k", "iq3_s"),
    "iq2_s": Mix("iq2_xs", "q4_k:grouped iq3_s", "iq3_s", "iq3_s:eighth", "q5_k", "iq3_s"),
    **{
        kind: Mix(kind, "q4_k:grouped q2_k", "", "q2_k:eighth", "q5_k", "q2_k")
        for kind in ("iq2_xs", "iq2_xxs")
    },
    **{
        kind: Mix(kind, "q4_k:grouped q2_k", "iq2_xxs", "q2_k:eighth", "q5_k", "q2_k")
        for kind in ("iq1_m", "iq1_s")
    },
    **{kind: Mix(kind, embedding="q4_k") for kind in ("tq2_0", "tq1_0")},
    "q1_0": Mix("q1_0"),
}
# For a matrix whose rows are no multiple of 256. The other types of that block size become 4.5 bits.
FALLBACKS = {"q6_k": "q8_0", "q5_k": "q5_1", "q4_k": "q5_0"}
SMALL_BLOCKS = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "q1_0", "mxfp4")


def matrix_type(model: LanguageModel, name: str, precision: str) -> str:
    mix, shape = MIXES[precision], model.shapes[name]
    is_ragged = shape[-1] % 256 > 0
    if name == (TOKENS if model.is_tied else OUTPUT):
        return "q8_0" if is_ragged else mix.head
    if precision == "mxfp4" and len(shape) == 3:
        return "mxfp4"
    kind = _in_layer(model, name, mix) if name.startswith("blk.") else mix.embedding or mix.most
    return FALLBACKS.get(kind, "q4_0") if is_ragged and kind not in SMALL_BLOCKS else kind


def _in_layer(model: LanguageModel, name: str, mix: Mix) -> str:
    _, number, part = name.removesuffix(".weight").split(".")[:3]
    layer, layers = int(number), len(model.caches)
    rules = {"attn_v": mix.values, "attn_output": mix.attention_output, "ffn_down": mix.down}
    rules |= dict.fromkeys(("attn_q", "attn_k"), mix.queries_and_keys)
    rules |= dict.fromkeys(("ffn_up", "ffn_gate"), mix.up)
    is_middle = layers // 8 <= layer < 7 * layers // 8
    holds = {"": True, "four": layer < 4, "eighth": layer < layers // 8, "sixteenth": layer < layers // 16}
    holds |= {"middle": is_middle, "thirds": not is_middle or (layer - layers // 8) % 3 == 2}
    holds["grouped"] = model.heads * model.key_width >= 4 * model.caches[layer].keys  # heads share keys
    choices = (rule.partition(":") for rule in rules.get(part.removesuffix("_exps"), "").split())
    return next((kind for kind, _, which in choices if holds[which]), mix.most)
