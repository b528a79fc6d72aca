"""A placed PyTorch module gives what the module now gives, or says what has changed."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import placement as pl
from placement.envs.executors import unsplit_plan
from tests import torch_models
from tests.envs.executors.test_torch import WITH_GPUS, gpus  # noqa: F401
from tests.placing import plan_by, real_cluster

CPUS = real_cluster("torch", "cpu", "cpu")
X = torch.linspace(-2, 3, 12).reshape(3, 4)
OFFSET = 1.0


class Net(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LeakyReLU(0.1), nn.Linear(4, 4))
        self.scale, self.settings = 2.0, SimpleNamespace(order=[3, 2, 1, 0])
        self.table, self.shift = np.ones(4, np.float32), torch.ones(4)
        self.history = []  # which `forward` never reads

    def forward(self, x):
        y = self.body(x)[:, self.settings.order] * self.scale * float(self.table.sum())
        return y**self.power + self.shift + OFFSET


def split(model, args=(X,), kwargs=None, cluster=CPUS, dims=None):
    graph = pl.trace(model, args, kwargs, dims=dims)
    plan = plan_by(graph, lambda op: cluster.names[-1 - (2 * graph.position[op.name] < len(graph))])
    assert len(plan.stages) == 2
    return pl.place_model(model, args, kwargs, cluster=cluster, plan=plan, dims=dims)


def unsplit(model):
    return pl.place_model(model, X, cluster=CPUS, plan=unsplit_plan(pl.trace(model, X), "A"))


def other_weights(model):
    return {name: x + 1 for name, x in model.state_dict().items()}


REFUSED = {
    r"'body\.0\.weight' was replaced": lambda m, _: m.load_state_dict(other_weights(m), assign=True),
    r"'body\.3\.bias' was replaced": lambda m, _: setattr(m.body[3].bias, "data", torch.ones(4)),
    r"'body\.1\.running_var' was replaced": lambda m, _: setattr(m.body[1], "running_var", X[2].clone()),
    r"'body\.0\.weight' was replaced, 'body\.0\.bias'": lambda m, _: m.body[0].half().float(),
    "the module is now in training mode": lambda m, _: m.train(),
    r"'body\.1' is now in training mode": lambda m, _: m.body[1].train(),
    r"'body\.2' was replaced": lambda m, _: m.body.__setitem__(2, nn.Tanh()),
    r"'body\.4' was added": lambda m, _: m.body.append(nn.Tanh()),
    r"'body\.2\.negative_slope' was 0.1 and is now 0.5": lambda m, _: setattr(
        m.body[2], "negative_slope", 0.5
    ),
    r"'body\.2\.forward' was added": lambda m, _: setattr(m.body[2], "forward", torch.tanh),
    r"'settings\.order\.0' was 3 and is now 0": lambda m, _: m.settings.order.reverse(),
    "'shift' was written to": lambda m, _: m.shift.add_(1),
    "'table' was written to": lambda m, _: m.table.fill(2),
    r"'Net\.power' was 1 and is now 2": lambda _, patch: patch.setattr(Net, "power", 2),
    "'OFFSET' was 1.0 and is now 5.0": lambda _, patch: patch.setitem(globals(), "OFFSET", 5.0),
    r"'body\.0' has a forward hook": lambda m, _: m.body[0].register_forward_hook(lambda *io: -io[2]),
    "the module has a forward hook": lambda m, _: m.register_forward_pre_hook(lambda _, x: -x[0]),
    r"'body\.0\.weight_orig' was added": lambda m, _: prune.l1_unstructured(m.body[0], "weight", 0.5),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_change_is_named_by_a_split_module_and_followed_by_an_unsplit_one(reason, monkeypatch):
    model = Net().eval()
    in_stages, whole = split(model), unsplit(model)
    before = in_stages(X)
    assert_close(before, model(X))
    REFUSED[reason](model, monkeypatch)
    with pytest.raises(pl.InputError, match=reason):
        in_stages(X)
    assert_close(whole(X), model(X))
    assert not torch.equal(whole(X), before)


def test_another_type_is_named():
    placed = split(model := Net().eval())
    model.body[0].double()
    with pytest.raises(pl.InputError, match=r"'body\.0\.weight' is now torch.float64"):
        placed(X)


def test_what_changes_nothing_or_is_undone_is_accepted():
    placed = split(model := Net().eval(), dims={"x.0": (2, 5)})
    model.train()
    with pytest.raises(pl.InputError, match="training mode"):
        placed(X)
    model.eval().requires_grad_(False).to("cpu")
    model.scale = float("2")
    model.history.append(1)
    model.register_forward_hook(print).remove()
    assert_close(placed(X), model(X))


def test_a_size_that_needs_another_trace_does_not_hide_a_change():
    model = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1))
    placed = split(model, dims={"input.0": (1, 3)})
    assert_close(placed(X[:1]), model(X[:1]))
    model[1].negative_slope = 0.5
    with pytest.raises(pl.InputError, match="negative_slope"):
        placed(X[:1])


WRITES = [
    lambda m: m.load_state_dict(other_weights(m)),
    lambda m: m.body[3].weight.data.mul_(2),
    lambda m: m.body[0].weight.detach()[1, 2].add_(1),
    lambda m: m.body[1].running_mean.add_(1),
]


@pytest.mark.parametrize("cluster", [CPUS, WITH_GPUS], ids=["shared", "copied"])
def test_weights_that_are_written_in_place_are_followed(cluster, gpus):  # noqa: F811
    model = Net().eval()
    graph = pl.trace(model, X)
    plan = plan_by(graph, lambda op: cluster.names[-1 - op.name.startswith("body")])
    with gpus:
        runnable = pl.compile_plan(graph, plan, cluster)
        for write in WRITES:
            write(model)
            assert_close(runnable.call_model((X,), {}), model(X))


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        old, self.total = self.total, self.total + x.sum(0)
        return x * self.total, old[1:]


@pytest.mark.parametrize("planned", [True, False])
def test_calls_share_the_modules_buffers_and_planning_leaves_them_alone(planned):
    model = nn.Sequential(
        nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.BatchNorm1d(4), Running()
    )
    model.requires_grad_(False)
    twin, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    if planned:
        placed = pl.place_model(model, X, cluster=CPUS, method="single")
    else:
        plan = plan_by(pl.trace(model, X), lambda op: "AB"[op.name[0] in "45"])
        placed = pl.place_model(model, X, cluster=CPUS, plan=plan)
    for call in (placed, placed, model, placed):
        assert_close(call(X), twin(X))
        assert_close(model.state_dict(), twin.state_dict())
    for each in (model, twin):
        each[5].total.data.fill_(7)
    assert_close(placed(X), twin(X))
    placed.reset()
    assert_close(model.state_dict(), start)


def test_a_buffer_that_the_root_assigns_to_is_state_too():
    placed, twin = split(Running()), Running()
    assert_close([placed(X) for _ in range(3)], [twin(X) for _ in range(3)])


def test_a_hook_from_the_start_sees_only_the_users_calls():
    model, seen = Net().eval(), []
    hook = model.body[1].register_forward_hook(lambda *io: seen.append(io[2]))
    with pytest.raises(pl.InputError, match=r"'body\.1' has a forward hook"):
        split(model)
    with pytest.warns(UserWarning, match=r"left unsplit: 'body\.1' has a forward hook"):
        placed = pl.place_model(model, X, cluster=CPUS, dims={"x.0": (1, 3)})
    assert seen == []
    assert_close(placed(X), model(X))
    assert [type(x) for x in seen] == [torch.Tensor] * 2 and torch.equal(*seen)
    small = pl.Cluster([pl.Device(name, backend="torch", memory=300) for name in "AB"])
    with pytest.raises(pl.InputError, match="has a forward hook"):
        pl.place_model(model, X, cluster=small)
    hook.remove()
    placed = split(model)
    with nn.modules.module.register_module_forward_hook(lambda *io: seen.append(io[2])):
        for refused in (lambda: placed(X), lambda: pl.trace(model, X)):
            with pytest.raises(pl.InputError, match="for all modules"):
                refused()
    assert len(seen) == 2


def test_pruning_is_traced_with_its_hook():
    model = Net().eval()
    prune.l1_unstructured(model.body[0], "weight", 0.5)
    placed = split(model)
    for _ in range(2):
        assert_close(placed(X), model(X))


class Doing(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.effect, self.calls, self.kept, self.count, self.cache = effect, 0, [], torch.zeros(()), None

    def forward(self, x):
        return (x * self.effect(self, x)).sin()


EFFECTS = {
    "changes 'calls'": lambda m, x: setattr(m, "calls", m.calls + 1) or m.calls,
    "changes 'count'": lambda m, x: setattr(m, "count", m.count + 1) or m.count,
    r"changes 'len\(kept\)'": lambda m, x: m.kept.append(x) or len(m.kept),
    "draws from 'random'": lambda m, x: random.random(),
    "draws from 'numpy.random'": lambda m, x: np.random.rand(),
}


@pytest.mark.parametrize("reason", EFFECTS)
def test_a_module_whose_python_has_effects_is_not_split(reason):
    model = Doing(EFFECTS[reason])
    with pytest.raises(pl.InputError, match=reason):
        split(model)
    assert (model.calls, model.kept, model.count) == (0, [], 0)
    with pytest.warns(UserWarning, match="left unsplit"):
        placed = pl.place_model(model, X, cluster=CPUS)
    assert not torch.equal(placed(X), placed(X))


def test_a_cache_that_is_already_filled_is_a_weight():
    def cached(module, x):
        module.cache = torch.arange(4) if module.cache is None else module.cache
        return module.cache

    expected = (model := Doing(cached))(X)
    assert_close(split(model)(X), expected)


def test_a_function_is_watched_through_its_closure():
    layer, gain = nn.Linear(4, 4), torch.ones(4)

    def function(x):
        return (layer(x) * gain).sin() * gain.tolist()[0]

    placed = split(function)
    layer.bias.data.add_(1)
    assert_close(placed(X), function(X))
    gain.add_(1)
    with pytest.raises(pl.InputError, match="'gain' was written to"):
        placed(X)


class Mixed(nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x).float().sin() + x


def test_a_module_runs_in_the_precision_that_it_would_itself():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    one_core = pl.Cluster([pl.Device("A", backend="torch", cores=[0])])
    with torch.autocast("cpu", torch.bfloat16):
        in_stages = split(model)
        whole = pl.place_model(model, X, cluster=one_core, plan=unsplit_plan(in_stages.graph, "A"))
        assert_close(whole(X), model(X))
        with pytest.raises(pl.InputError, match="under autocast"):
            in_stages(X)
    assert_close(in_stages(X), model(X))
    assert_close(split(mixed := Mixed(4, 4))(X), mixed(X))


def test_a_gradient_through_a_placed_module_is_refused_and_never_left_out():
    placed, x = split(model := Net().eval()), X.clone().requires_grad_()
    assert_close(placed(x), model(x))
    with pytest.raises(RuntimeError, match="forward only"):
        (placed(x) + x).sum().backward()
    with torch.inference_mode():
        assert_close(placed(X * 2), model(X * 2))


def test_a_transformers_model_is_watched_with_its_configuration():
    pytest.importorskip("transformers")
    model, args, kwargs = torch_models.distilbert()
    kwargs |= {"output_hidden_states": True}
    placed = split(model, args, kwargs)
    for _ in range(2):
        assert_close(dict(placed(*args, **kwargs)), dict(model(*args, **kwargs)))
    model.config.return_dict = False
    with pytest.raises(pl.InputError, match=r"'config\.return_dict' was True and is now False"):
        placed(*args, **kwargs)


def test_a_model_that_generates_follows_its_original():
    pytest.importorskip("transformers")
    model, (ids,), _ = torch_models.distilgpt2()
    placed = pl.place_model(model, cluster=CPUS)
    before, first = placed(ids).logits, placed._runnable._split
    placed.generate(ids, max_new_tokens=2)
    assert placed._runnable._split is first
    model.load_state_dict({name: x * 2 for name, x in model.state_dict().items()}, assign=True)
    model.transformer.h[0].register_forward_pre_hook(lambda _, given: (given[0].flip(-1), *given[1:]))
    assert_close(placed(ids).logits, model(ids).logits)
    assert not torch.equal(placed(ids).logits, before)
