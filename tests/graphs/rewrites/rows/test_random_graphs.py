"""Whatever the analysis accepts gives, in shards, the values that ONNX Runtime gives for the whole."""

import itertools
import random
import re

import numpy as np
import pytest

import placement as pl
from tests.graphs.formats.samples import session
from tests.graphs.rewrites.rows.sharded import assert_same, graph_of, model_of, sharded_session

# Each makes Y from X and Z, which are earlier values. All three have three axes, of size 4 at the top of the
# ranges. A is an axis, P an order of axes, and S one of the input's sizes; `(this|that)` is a choice.
BLOCKS = (
    "Y = (Tanh|Neg|Relu|Identity)(X)",
    "Y = (Add|Mul|Max)(X, (Z|Z|w4|w4x1|w4x1x1))",
    "Y = Transpose<perm=[P]>(X)",
    "Y = MatMul((X, Z|X, w4x4|w4x4, X|X, w4x4x4))",
    "m_ = MatMul((X, w4|w4, X))  u_ = Unsqueeze(m_, {A})  Y = Add(Z, u_)",
    'Y = Einsum<equation="(abc,abd->acd|abc,adc->abd|abc,cbd->abd|abc,dbc->adb)">(X, Z)',
    "m_ = Reduce(Sum|Max|Mean)(X, {A})  Y = Sub(Z, m_)",
    "m_ = ReduceSum<keepdims=0>(X, {A})  u_ = Unsqueeze(m_, {A})  Y = Add(Z, u_)",
    "m_ = ReduceMax(X, {(0, 1|0, 2|1, 2)})  u_ = Squeeze(m_, {A})  Y = Add(Z, u_)",
    "Y = (Softmax|LogSoftmax|LpNormalization)<axis=A>(X)",
    "Y = LayerNormalization<axis=(-1|1)>(X, w4)",
    "Y = InstanceNormalization(X, w4, w4)",
    "Y = CumSum(X, {A;})",
    "Y = Trilu(X)",
    "Y, i_ = TopK<axis=A>(X, S)",
    "i_ = ArgMax<axis=A>(X)  g_ = GatherElements<axis=A>(Z, i_)  Y = Add(X, g_)",
    "i_ = ArgMax<axis=A, keepdims=0>(X)  Y = Gather<axis=(0|1)>(w4x4, i_)",
    "Y = Gather<axis=A>(X, {1, 0, 0, 1})",
    "Y = Slice(X, {-1}, {-99}, {A}, {-1})",
    "Y = Slice(X, {0}, (S|{4}|{9223372036854775807}), {A})",
    "Y = Pad(X, {1, -1}, {0.5;}, {A})",
    "a_, b_ = Split<axis=A, num_outputs=2>(X)  Y = Concat<axis=A>(b_, a_)",
    "t_ = Tile(X, {(2, 1, 1|1, 2, 1|1, 1, 2)})  Y = Slice(t_, {1}, {5}, {A})",
    'Y = Resize<mode="(nearest|linear)">(X, "", {(1., 1., 2.|1., 1., .5|2., 1., 1.|1., 2., 1.)})',
    "Y = Conv<pads=[1, 1]>(X, w4x4x3)",
    "Y = (Max|Average)Pool<kernel_shape=[3], pads=[1, 1]>(X)",
    """a_ = (LSTM<hidden_size=4>(X, w1x16x4, w1x16x4)|RNN<hidden_size=4>(X, w1x4x4, w1x4x4))
    Y = Squeeze(a_, {1})""",
    "q_ = QuantizeLinear<axis=A>(X, ({.1;}|{.1, .2, .3, .4}))  Y = Cast<to=1>(q_)",
    "k_ = Concat<axis=0>((S|{0}|{4}), (S|{0}|{-1}), (S|{4}))  Y = Reshape(X, k_)",
    "f_ = Flatten<axis=(1|2)>(X)  m_ = Softmax<axis=(0|1)>(f_)  k_ = Shape(Z)  Y = Reshape(m_, k_)",
    "f_ = Reshape(X, {-1, (4|8)})  m_ = CumSum(f_, {(0|1|1);})  k_ = Shape(X)  Y = Reshape(m_, k_)",
    "f_ = Flatten<axis=2>(X)  m_ = Gemm<transB=(0|1)>(f_, w4x4, w4)  k_ = Shape(Z)  Y = Reshape(m_, k_)",
    "k_ = Concat<axis=0>((S|{1}), (S|{1}), (S|{1}))  e_ = Expand((w1|w4|w4x1), k_)  Y = Add(X, e_)",
    "k_ = Concat<axis=0>((S|{1}), (S|{1}), {1})  e_ = Tile(w1x1x4, k_)  Y = Add(X, e_)",
    "k_ = (Add|Sub|Div|Min)(S, S)  n_ = Cast<to=1>(k_)  Y = Add(X, n_)",
    "c_ = (Equal|Less)(S, (S|{2}|{-1}))  Y = Where(c_, X, Z)",
    """n_ = Squeeze(S)  r_ = Range({0;}, n_, {1;})  f_ = Cast<to=1>(r_)
    u_ = Unsqueeze(f_, {(0, 1|0, 2|1, 2)})  Y = Add(X, u_)""",
    """r_ = Range({0;}, (n0|n0|n1), {1;})  u_ = Unsqueeze(r_, {1})  o_ = Mul(u_, (n1|n1|{4;}|{1;}))
    c_ = Range({0;}, (n0|n1|n1), {1;})  i_ = Add(o_, c_)  f_ = Flatten<axis=2>(X)  Y = Gather(f_, i_)""",
    """c_ = Less(S, {3})  Y = If(c_) <then_branch = p () => (a_) { a_ = Softmax<axis=A>(X) },
    else_branch = q () => (b_) { b_ = Transpose<perm=[P]>(Z) }>""",
)
SIZES = "s = Shape(x)" + "".join(f" s{n} = Gather(s, {{{n}}}) n{n} = Gather(s, {{{n};}})" for n in range(3))
CHOICE = re.compile(r"\(((?:[^()|]|\([^()|]*\))*(?:\|(?:[^()|]|\([^()|]*\))*)+)\)")


def random_body(rng, blocks):
    values, lines = ["x"], [SIZES]
    for number, text in enumerate(blocks):
        while CHOICE.search(text):
            text = CHOICE.sub(lambda match: rng.choice(match[1].split("|")), text)
        made = "y" if number == len(blocks) - 1 else f"v{number}"
        words = {
            "X": lambda: values[-1],
            "Y": lambda made=made: made,
            "Z": lambda: rng.choice(values),
            "A": lambda: str(rng.randrange(-3, 3)),
            "P": lambda: str(rng.sample(range(3), 3))[1:-1],
            "S": lambda: f"s{rng.randrange(3)}",
        }
        text = re.sub(r"\b[XYZAPS]\b", lambda match, words=words: words[match[0]](), text)
        lines.append(re.sub(r"\b([a-z])_\b", rf"\1_{number}", text))
        values.append(made)
    return "\n".join(lines)


def run_or_none(whole, given):
    try:
        return whole.run(None, given)
    except Exception:  # a random graph need not take every size; ONNX Runtime's errors share no other base
        return None


def is_compared(block, seed, folder):
    """Draws a graph with the block in it. If that is valid and accepted, its shards must match."""
    rng = random.Random(seed)
    blocks = [block, *rng.choices(BLOCKS, k=rng.randrange(3))]
    rng.shuffle(blocks)
    axes = rng.sample(["batch", "seq", "4"], 3) if rng.random() < 0.4 else ["batch", "seq", "4"]
    model = model_of(body := random_body(rng, blocks), f"float[{', '.join(axes)}] x")
    is_ranged = rng.random() < 0.6
    try:
        graph = graph_of(model, folder, batch=(3, 4) if is_ranged else 4, seq=(2, 4) if is_ranged else 4)
        whole = session(model.SerializeToString())
    except Exception:  # not a valid model
        return False
    requests = []
    for batch, seq in ((4, 4), (3, 4), (4, 2), (3, 3)) if is_ranged else ((4, 4),):
        shape = [{"batch": batch, "seq": seq, "4": 4}[axis] for axis in axes]
        given = {"x": np.random.default_rng(seed).standard_normal(shape, np.float32)}
        if (expected := run_or_none(whole, given)) is not None:
            requests.append((given, expected))
    if not requests:
        return False
    try:
        shards = sharded_session(graph)
    except pl.InputError as error:
        assert "cannot be cut into shards" in str(error), body
        return False
    for given, expected in requests:
        assert_same(shards.run(None, given), expected, f"seed {seed}: {axes}\n{body}")
    return True


@pytest.mark.parametrize("number", range(len(BLOCKS)))
def test_accepted_graphs_give_the_same_values_in_shards(number, tmp_path):
    seeds = range(1000 * number, 1000 * number + 200)
    compared = (seed for seed in seeds if is_compared(BLOCKS[number], seed, tmp_path))
    assert len(list(itertools.islice(compared, 3))) == 3
