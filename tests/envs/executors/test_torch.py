import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import placement as pl
from placement.envs.executors import make_executor, unsplit_plan
from placement.envs.executors.traced import torch_backend, torch_stages
from tests import torch_models
from tests.builders import MB, two_devices
from tests.placing import plan_by, random_plan, real_cluster
from tests.pretend_gpus import PretendGpus, device_of, maker_of, pretend_streams

CPUS = pl.Cluster(torch_backend.find_devices())
WITH_GPUS = real_cluster("torch", "cpu", "cuda:0", "cuda:1")


@pytest.fixture
def gpus(monkeypatch):
    """Two pretended GPUs: in the devices' threads from the start, and here once the result is entered."""
    start = torch_stages._start_thread
    monkeypatch.setattr(
        torch_stages, "_start_thread", lambda device: (start(device), PretendGpus().__enter__())
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    pretend_streams(monkeypatch)
    return PretendGpus()


def compile_at_random(rng, graph, cluster, switch=0.4):
    return make_executor(graph, cluster)(random_plan(rng, graph, cluster, switch).checked(graph, cluster))


def test_a_tied_weight_counts_once_together_and_on_each_device_apart():
    """Case 15."""
    graph = pl.trace(*torch_models.tied())
    users = [op.name for op in graph.ops if "embed.weight" in op.weights or "head.weight" in op.weights]
    assert [name.partition("/")[0] for name in users] == ["embed", "head"]
    assert graph.weights["gain"] == graph.weights["shift"] == 400
    problem = pl.Problem(graph, two_devices())
    together = pl.simulate(problem, unsplit_plan(graph, "A")).peak_memory
    apart = pl.simulate(problem, plan_by(graph, lambda op: "B" if op.name == users[1] else "A")).peak_memory
    assert [size // MB for size in (together["A"], apart["A"], apart["B"])] == [4, 4, 4]


def test_a_model_on_the_meta_device_is_planned_but_not_run():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(50_000, 50_000, bias=False) for _ in range(4)))
    model[3].weight = model[0].weight
    graph = pl.trace(model, torch.ones(1, 50_000))
    assert graph.weight_bytes == 30e9 and graph.ops[0].flops == 5e9
    plan = pl.place(pl.Problem(graph, two_devices(memory=21e9)), "anneal", budget=200)
    assert set(plan.devices.values()) == {"A", "B"}
    with pytest.raises(pl.InputError, match="shapes without values"):
        make_executor(graph, CPUS)


@pytest.fixture(scope="module")
def mutating():
    model, args, kwargs = torch_models.mutating()
    return model, args, pl.trace(model, args, kwargs)


@pytest.mark.parametrize("seed", [None, 0, 1, 2, 3])
def test_in_place_ops_buffers_and_keywords(mutating, gpus, seed):
    model, (x,), graph = mutating
    eager, seen, eager_seen = copy.deepcopy(model), torch.zeros(2), torch.zeros(2)
    with gpus, torch.no_grad():
        if seed is None:
            runnable = make_executor(graph, WITH_GPUS)(unsplit_plan(graph, "A"))
        else:
            runnable = compile_at_random(np.random.default_rng(seed), graph, WITH_GPUS, 0.8)
        found = [runnable.call_model((x * n,), {"scale": 3, "seen": seen, "extra": None}) for n in (1, 2, 3)]
        runnable.reset()
        again = runnable.call_model((x,), {"seen": torch.zeros(2), "scale": 3})
        assert_close(found, [eager(x * n, seen=eager_seen, scale=3) for n in (1, 2, 3)])
    assert_close(again, found[0])
    assert seen.tolist() == [3, 3]
    assert not model.total.any() and model.norm.num_batches_tracked == 0  # the user's own is left alone


def test_state_counts_in_memory_and_stays_with_its_ops(mutating):
    graph = mutating[2]
    assert sum(op.state_bytes for op in graph.ops) == 3 * 16 + 8
    on_total = [name for name, step in graph.source.model.ops.items() if "total" in step.inputs]
    assert (
        len(on_total) == 2 and len({graph.ops[graph.position[name]].group for name in on_total} - {None}) == 1
    )


def test_other_calls_are_refused_by_name(mutating):
    _, (x,), graph = mutating
    runnable, seen = compile_at_random(np.random.default_rng(0), graph, CPUS), torch.zeros(2)
    for args, kwargs, reason in (
        ((x[:2],), {"scale": 3}, r"'x' was placed as float32\[3, 4\], and is now float32\[2, 4\]"),
        ((x,), {}, "'scale' was fixed at 3 when the model was placed, and is now 2"),
        ((x,), {"scale": 3, "extra": x}, "without the arguments 'extra'"),
    ):
        with pytest.raises(pl.InputError, match=reason):
            runnable.call_model(args, {"seen": seen, **kwargs})


@pytest.mark.parametrize("name", ["distilbert", "distilgpt2", "t5"])
def test_hugging_face_models_match_across_devices(name, gpus):
    pytest.importorskip("transformers")
    model, args, kwargs = getattr(torch_models, name)()
    graph, expected = pl.trace(model, args, kwargs), model(*args, **kwargs)
    assert graph.weight_bytes >= sum(p.nbytes for p in model.parameters()) and not graph.source.notes
    assert all(op.flops is not None for op in graph.ops)
    found = compile_at_random(np.random.default_rng(0), graph, CPUS).call_model(args, kwargs)
    assert type(found) is type(expected)
    assert_close(dict(found), dict(expected))
    with gpus:
        found = compile_at_random(np.random.default_rng(1), graph, WITH_GPUS).call_model(args, kwargs)
    assert_close(dict(found), dict(expected))


def test_tensors_sit_on_the_planned_devices(gpus):
    model, args, _ = torch_models.skip()
    graph = pl.trace(model, args)
    plan = plan_by(graph, lambda op: "B" if op.name.startswith("left") else "C")
    with gpus:
        runnable = make_executor(graph, WITH_GPUS)(plan)
        (output,) = runnable({"x": args[0].numpy()}).values()
    assert [{str(device_of(w)) for w in task.weights} for task in runnable.tasks] == [{"cuda:0"}, {"cuda:1"}]
    assert str(device_of(output)) == "cuda:1"
    assert_close(output, model(*args))


def test_a_copy_between_gpus_waits_for_neither_ones_other_work(gpus):
    def branches(x):
        first = x.exp()
        return first.sin(), x.tanh(), first.cos()

    graph = pl.trace(branches, (torch.ones(4),))
    exp, sin, tanh, cos = ([op.name] for op in graph.ops)
    plan = pl.Plan([pl.Stage("B", exp), pl.Stage("B", sin), pl.Stage("C", tanh), pl.Stage("C", cos)])
    with gpus:
        runnable = make_executor(graph, WITH_GPUS)(plan)
        runnable._awaited[3].add(1)  # as on real GPUs, whose threads run far ahead of them
        made = list(map(maker_of, runnable.call_model((torch.ones(4).to("cuda:1"),), {})))
    (copy,) = (w for w in made[2].after if w.name == "copy" and any("exp" in x.name for x in w.after))
    assert {work.name.partition(".")[0] for work in copy.after} == {"copy", "exp"}
    assert made[2].is_awaited and not any("sin" in work.name for work in made[2].after)


def test_an_absent_gpu_is_named():
    with pytest.raises(pl.InputError, match="'A' is cuda:63, and PyTorch sees"):
        make_executor(torch_backend.probe_graph(4), real_cluster("torch", "cuda:63"))


class Wired(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
        self.wiring = [(int(rng.integers(7)), *rng.integers(i + 2, size=2).tolist()) for i in range(9)]

    def forward(self, x, y):
        layers = [
            lambda a, b: self.linear(a),
            lambda a, b: self.norm(a + b),
            lambda a, b: a.add_(b.sin()),
            lambda a, b: a.t(),
            lambda a, b: a[1:3].mul_(0.5).sum(0) + b,
            lambda a, b: torch.cat(a.split(2)[::-1]),
            lambda a, b: a @ self.linear.weight.t() * torch.eye(4, device=a.device),
        ]
        values = [x * 1, y * 1]
        for layer, a, b in self.wiring:
            values.append(layers[layer](values[a], values[b]))
        return values[-4:]


@pytest.mark.parametrize("seed", range(6))
def test_random_placements_of_random_models_match(seed, gpus):
    rng = np.random.default_rng(seed)
    model, args = Wired(rng), tuple(torch.tensor(rng.standard_normal((2, 4, 4), dtype=np.float32)))
    graph = pl.trace(model, args)
    with torch.no_grad():
        expected = model(*args)
    with gpus:
        for cluster in (CPUS, WITH_GPUS) * 3:
            runnable = compile_at_random(rng, graph, cluster)
            assert_close(runnable.call_model(args, {}), expected)
        requests = [{"x": args[0] * n, "y": args[1]} for n in range(6)]
        assert_close(list(runnable.stream(requests)), [runnable(request) for request in requests])


class Irregular(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 2)

    def forward(self, x, y):
        picked = torch.cond(x.sum() > 0, lambda x: x + torch.ones(2, device=x.device), lambda x: -x, (x,))
        return self.lstm(picked - y)[0].bfloat16(), x[x > 0].sum(), x.argmax().item()


def test_branches_recurrence_and_sizes_that_depend_on_the_data():
    model, x = Irregular(), torch.ones(3, 2)
    graph = pl.trace(model, (x, x))  # one tensor twice is still two inputs
    assert not graph.source.notes  # x[x > 0] is no larger than x, so nothing is guessed
    runnable = compile_at_random(np.random.default_rng(0), graph, CPUS)
    for args in ((x, 2 * x), (torch.tensor([[-9.0, 1], [2, 0], [0, 0]]), x)):
        assert_close(runnable.call_model(args, {}), model(*args))
    assert runnable.to_numpy(runnable({"x": x, "y": x}))[graph.outputs[0]].dtype.name == "bfloat16"
    assert np.isfinite(torch_backend.time_ops(graph, CPUS.devices[-1])).all()


def test_a_failed_stage_raises_and_the_next_call_works():
    model, good = nn.Sequential(nn.Embedding(3, 2), nn.Tanh(), nn.Linear(2, 2)), torch.tensor([1])
    graph, threads = pl.trace(model, good), torch.get_num_threads()
    plan = plan_by(graph, lambda op: CPUS.names[-1 if op.type == "tanh" else 0])
    placed = pl.place_model(model, good, cluster=CPUS, plan=plan)
    with pytest.raises(IndexError):
        placed(torch.tensor([7]))
    assert_close(placed(input=good), model(good))
    assert inspect.signature(placed) == inspect.signature(model.forward)
    assert torch.get_num_threads() == threads
    assert pickle.loads(pickle.dumps(graph.source.model)).ops.keys() == graph.position.keys()


def test_randomness_and_untraceable_code_are_reported():
    assert "are random" in pl.trace(nn.Dropout(), torch.ones(4)).source.notes[0]
    with pytest.raises(pl.InputError, match=r"torch.export cannot trace .*test_torch.py, line"):
        pl.trace(lambda x: x if x.sum() > 0 else -x, torch.ones(2))
