import json
from collections import namedtuple
from functools import partial

import numpy as np
import pytest

import placement as pl
from placement.envs.executors import make_executor, unsplit_plan
from placement.envs.executors.traced import jax_backend
from placement.envs.executors.traced.stages import Task
from tests.placing import plan_by, random_plan, real_cluster

jax = pytest.importorskip("jax")
jnp = jax.numpy
JaxExecutor = pytest.importorskip("placement.envs.executors.traced.jax_stages").JaxExecutor

CLUSTER = real_cluster("jax", "cpu:0", "cpu:1", "cpu:2")
Pair = namedtuple("Pair", "first second")


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def placed_at_random(function, args, kwargs=None, seed=0):
    plan = random_plan(np.random.default_rng(seed), pl.trace(function, args, kwargs), CLUSTER, switch=0.7)
    assert len(plan.stages) > 1
    return pl.place_model(function, args, kwargs, cluster=CLUSTER, plan=plan)


def two_branches():
    rng = np.random.default_rng(0)
    draw = partial(rng.standard_normal, dtype=np.float32)
    table = jnp.asarray(draw((4, 4)))

    @jax.jit
    def right(weight, x):
        return jnp.tanh(x @ weight) @ table

    def model(params, batch):
        with jax.named_scope("left"):
            left = jnp.sin(batch.first @ params["left"].T)
        return {"sum": left + right(params["right"][0], batch.second), "left": left}

    return model, ({"left": draw((4, 4)), "right": [draw((4, 4))]}, Pair(draw((2, 4)), draw((2, 4))))


def by_branch(op):
    return {"left": "B", "right": "C"}.get(op.name.partition("/")[0], "A")


def test_pytrees_closed_over_arrays_and_inner_jit_are_imported():
    graph = pl.trace(*two_branches())
    assert graph.inputs == ("batch.first", "batch.second")
    assert graph.weights == {"params.left": 64, "params.right.0": 64, "constant": 64}
    assert {op.name: op.weights for op in graph.ops} == {
        "left/dot_general": ("params.left",),  # the transpose belongs to it
        "left/sin": (),
        "right/dot_general": ("params.right.0",),
        "right/tanh": (),
        "right/dot_general_1": ("constant",),
        "add": (),
    }
    assert graph.ops[0].flops == 2 * 2 * 4 * 4
    assert graph.fingerprint == pl.trace(*two_branches()).fingerprint


def test_intermediates_and_weights_sit_on_the_planned_devices(monkeypatch):
    """Case 17."""
    model, args = two_branches()
    seen, run = {}, Task.run

    def spy(task, boxes):
        run(task, boxes)
        made = {
            name: boxes[places[0]][name] for name, places in zip(task.piece.outputs, task.routes, strict=True)
        }
        held = dict(zip(task.piece.weights, task.weights, strict=True))
        seen.update({name: value.device.id for name, value in (made | held).items()})

    monkeypatch.setattr(Task, "run", spy)
    found = pl.place_model(model, args, cluster=CLUSTER, plan=plan_by(pl.trace(model, args), by_branch))(
        *args
    )
    assert_same(found, model(*args))
    assert seen == {
        "left/sin": 1,
        "params.left": 1,
        "right/dot_general_1": 2,
        "params.right.0": 2,
        "constant": 2,
        "add": 0,
    }
    assert {value.device.id for value in found.values()} == {0}


@pytest.mark.parametrize("split", [True, False])
def test_new_weights_are_used(split):
    model, (params, batch) = two_branches()
    graph = pl.trace(model, (params, batch))
    plan = plan_by(graph, by_branch) if split else unsplit_plan(graph, "B")
    placed = pl.place_model(model, (params, batch), cluster=CLUSTER, plan=plan)
    placed(params, batch)
    params["left"] += 1  # in place
    assert_same(placed(params, batch), model(params, batch))
    for factor in (2, 3):
        scaled = jax.tree.map(lambda x, factor=factor: jnp.asarray(x) * factor, params)
        assert_same(placed(batch=batch, params=scaled), model(scaled, batch))


def test_control_flow_custom_derivatives_keys_and_odd_results():
    @jax.custom_vjp
    def clipped(x):
        return jnp.clip(x, -1, 1)

    clipped.defvjp(lambda x: (clipped(x), None), lambda _, slope: (slope,))

    def model(x, key, rate, flip=False):
        last, steps = jax.lax.scan(lambda total, row: (total + row, total * 2), x[0], x)
        count = jax.lax.while_loop(lambda n: n < x.sum(), lambda n: n + 1, 0)
        picked = jax.lax.cond(count > 3, jnp.cos, jnp.sin, jax.checkpoint(jax.nn.relu)(last))
        noise = jax.random.normal(jax.random.split(key)[1], x.shape)
        y = jax.device_put(clipped(steps) + picked * rate, jax.devices()[0]) + noise
        return (
            (-y if flip else y),
            y.astype(jnp.bfloat16) * rate,
            x,
            jnp.zeros(2),
            jnp.float32(1),
            None,
            count,
        )

    x = np.arange(6.0).reshape(3, 2)
    types = {op.type for op in pl.trace(model, (x, jax.random.key(0), 0.5)).ops}
    assert {"scan", "while", "cond", "relu", "clipped"} <= types
    placed = placed_at_random(model, (x, jax.random.key(0), 0.5), {"flip": True})
    args = (-x, jax.random.key(7), 0.25)
    found, expected = placed(*args, True), jax.jit(model, static_argnums=3)(*args, True)
    assert_same(
        *jax.tree.map(lambda a: a.astype(np.float32) if a.dtype == "bfloat16" else a, (found, expected))
    )
    assert found[1].dtype == jnp.bfloat16
    with pytest.raises(pl.InputError, match="'flip' was fixed at True"):
        placed(*args)


def test_callbacks_run_once_and_in_order():
    log = []

    def model(x):
        jax.debug.callback(lambda y: log.append(float(y)), jnp.abs(x) + 1, ordered=True)
        jax.debug.callback(lambda y: log.append(float(y)), x, ordered=True)
        return x * 2

    assert placed_at_random(model, (np.float32(0),), seed=1)(np.float32(-3)) == -6
    jax.effects_barrier()
    assert log == [4, -3]


def test_other_calls_are_refused_by_name():
    model, (params, batch) = two_branches()
    placed = placed_at_random(model, (params, batch))
    with pytest.raises(
        pl.InputError, match=r"'batch.second' was placed as float32\[2, 4\], and is now float32\[1, 4\]"
    ):
        placed(params, batch._replace(second=batch.second[:1]))
    with pytest.raises(pl.InputError, match=r"'batch.first' .* now int32"):
        placed(params, batch._replace(first=batch.first.astype(np.int32)))
    with pytest.raises(pl.InputError, match="'batch' was placed with the structure"):
        placed(params, tuple(batch))
    with pytest.raises(pl.InputError, match="'batch' are missing"):
        placed(params)
    with pytest.raises(pl.InputError, match="inside jit"):
        jax.jit(placed)(params, batch)


def test_what_cannot_be_traced_or_run_says_why():
    with pytest.raises(pl.InputError, match=r"cannot trace .*TracerBoolConversionError.*test_jax.py, line"):
        pl.trace(lambda x: x if x > 0 else -x, np.float32(1))
    with pytest.raises(pl.InputError, match="mutable array"):
        pl.trace(lambda x: jax.new_ref(x)[...], np.ones(2))
    hollow = pl.trace(lambda x: x @ x, jax.ShapeDtypeStruct((10**5, 10**5), np.float32))
    assert hollow.tensors["x"].nbytes == 4 * 10**10
    with pytest.raises(pl.InputError, match="'x' are shapes without values"):
        make_executor(hollow, CLUSTER)
    for target, reason in (
        ("cpu:7", "JAX_NUM_CPU_DEVICES=8"),
        ("tpu:0", "JAX has 0"),
        ("cpu 1", "looks like"),
    ):
        with pytest.raises(pl.InputError, match=reason):
            make_executor(pl.trace(jnp.sin, np.ones(2)), real_cluster("jax", target))


def random_function(rng):
    weights = jnp.asarray(rng.standard_normal((3, 4, 4), dtype=np.float32))
    layers = [
        lambda a, b: jnp.tanh(a @ weights[0]),
        lambda a, b: a * jnp.cos(b),
        lambda a, b: jax.nn.relu(a - b),
        lambda a, b: jnp.concatenate(jnp.split(a, 2)[::-1]),
        lambda a, b: jax.lax.scan(lambda c, row: (c + row, c), b[0], a)[1],
        jax.jit(lambda a, b: jnp.where(a > 0, a, b @ weights[1].T)),
    ]
    wiring = [(rng.integers(len(layers)), *rng.integers(i + 2, size=2)) for i in range(6)]

    def model(x, y):
        values = [x, y]
        for layer, a, b in wiring:
            values.append(layers[layer](values[a], values[b]))
        return values[-3:]

    return model


@pytest.mark.parametrize("seed", range(5))
def test_random_placements_of_random_models_match(seed):
    rng = np.random.default_rng(seed)
    model, args = random_function(rng), tuple(rng.standard_normal((2, 4, 4), dtype=np.float32))
    graph = pl.trace(model, args)
    cluster = real_cluster(
        "jax", "cpu:0", "cpu:1", "cpu:2", execution="sequential" if seed == 0 else "concurrent"
    )
    executor, expected = make_executor(graph, cluster), jax.jit(model)(*args)
    for _ in range(2):
        runnable = executor(random_plan(rng, graph, cluster).checked(graph, cluster))
        assert_same(runnable.call_model(args, {}), expected)
    requests = [{"x": args[0] * n, "y": args[1]} for n in range(6)]
    for request, outputs in zip(requests, runnable.stream(requests), strict=True):
        assert_same(outputs, runnable(request))


def test_a_stream_keeps_as_many_requests_in_flight_as_memory_is_counted_for():
    graph = pl.trace(lambda x: jnp.sin(jnp.cos(jnp.tanh(x))), (jnp.ones(4),))
    problem = pl.Problem(graph, CLUSTER, costs=np.ones((3, 3)), objective="throughput")
    plan = pl.plan_from(problem, [0, 1, 2])
    assert make_executor(graph, CLUSTER)(plan).depth == pl.simulate(problem, plan).requests_in_flight == 6


def test_every_op_gets_a_time():
    graph = pl.trace(lambda x: -((x[:1] + 1).sum() + x @ x), np.ones((40, 40), np.float32))
    seconds = jax_backend.time_ops(graph, CLUSTER.devices[1])
    assert seconds.shape == (len(graph),) and np.isfinite(seconds).all() and (seconds > 0).all()


def test_stages_compile_through_the_tuning_store(tmp_path, monkeypatch):
    monkeypatch.setenv("PLACEMENT_TUNE_RECORD", str(tmp_path))
    model, args = two_branches()
    plan = plan_by(pl.trace(model, args), by_branch)
    pl.place_model(model, args, cluster=CLUSTER, plan=plan)(*args)
    recorded = [json.loads(path.read_text())["name"] for path in tmp_path.glob("programs/*.json")]
    assert recorded == ["model_stage"] * 3


def test_a_policy_trains_on_latency_that_this_executor_measures(monkeypatch):
    """The simulator is told nonsense, so a reward that follows the executor's calls must come from them."""
    import gymnasium as gym

    model, args = two_branches()
    graph, cluster = pl.trace(model, args), real_cluster("jax", "cpu:0", "cpu:1")
    problem = pl.Problem(graph, cluster, costs=np.full((len(graph), 2), 1e4))
    compiled, compile_plan = [], JaxExecutor.__call__
    monkeypatch.setattr(
        JaxExecutor, "__call__", lambda *given: compiled.append(given[1]) or compile_plan(*given)
    )

    env = gym.make("placement/OneShot-v1", problem=problem, measure=True, coarsening="none")
    env.reset(seed=0)
    _, reward, *_, info = env.step(np.arange(len(graph)) % 2)
    env.close()
    assert reward == pytest.approx(info["speedup"]) and info["measured_seconds"] < 1e4
    assert {"A", "B"} in [set(plan.devices.values()) for plan in compiled]
    compiled.clear()

    policy = pl.train([problem], "hsdag", seed=0, budget=12, samples=4, measure=True)
    assert len(set(compiled)) > 1
    plan = pl.place(problem, policy, budget=4, measure=False)
    assert_same(pl.place_model(model, args, plan=plan)(*args), model(*args))


@pytest.mark.parametrize("split", [True, False])
def test_a_change_to_what_the_function_closes_over_is_named(split):
    table, settings, x = np.ones((2, 4, 4), np.float32), {"gain": 2.0, "unread": 0}, np.ones(4, np.float32)
    shift = jnp.zeros(4)

    def model(x):
        return jnp.sin(x @ table[1]) * settings["gain"] + shift

    graph = pl.trace(model, x)
    plan = plan_by(graph, lambda op: "AB"[split and op.type == "sin"])
    placed = pl.place_model(model, x, cluster=CLUSTER, plan=plan)
    placed(x)
    table[0], settings["unread"] = 5, 1
    assert_same(placed(x), model(x))
    table[1, 2, 3] = 5
    with pytest.raises(pl.InputError, match="'table' was written to"):
        placed(x)
    table[1, 2, 3], settings["gain"] = 1, 3.0
    with pytest.raises(pl.InputError, match=r"'settings\.gain' was 2\.0 and is now 3\.0"):
        placed(x)
    settings["gain"], shift = 2.0, jnp.ones(4)
    with pytest.raises(pl.InputError, match="'shift' was replaced"):
        placed(x)


def test_python_state_and_randomness_are_not_frozen():
    calls, x = [], np.ones(2, np.float32)

    def counting(x):
        calls.append(None)
        return jnp.sin(x) * len(calls)

    with pytest.raises(pl.InputError, match=r"'len\(calls\)' was"):
        pl.place_model(counting, x, cluster=CLUSTER, plan=unsplit_plan(pl.trace(counting, x), "A"))(x)
    rng = np.random.default_rng(0)
    with pytest.raises(pl.InputError, match="draws from 'rng'"):
        pl.trace(lambda x: x + rng.normal(), x)


def test_products_keep_the_precision_that_the_function_was_placed_with():
    def model(x):
        return jnp.sin(x @ x)

    x = np.ones((2, 2), np.float32)
    with jax.default_matmul_precision("highest"):
        graph = pl.trace(model, x)
        placed = pl.place_model(
            model, x, cluster=CLUSTER, plan=plan_by(graph, lambda op: "AB"[op.type == "sin"])
        )
        assert_same(placed(x), model(x))
    assert "HIGHEST" in graph.source.model.ops["dot_general"].key
    with pytest.raises(pl.InputError, match="jax_default_matmul_precision was 'highest'"):
        placed(x)
