"""An agent in PyG that learns which task goes next, and where: python examples/schedule_agent.py"""

import sys

import gymnasium as gym
import networkx as nx
import numpy as np
import torch
from torch import nn
from torch_geometric.nn import GINEConv
from torch_geometric.utils import softmax

import placement as pl

TASKS, DEVICES = 20, 3
WIDTH, GRAPHS, SAMPLES = 32, 12, 8  # an update plays so many graphs, each so many times


def task_graph(rng):
    """HEFT's own setting: unequal processors, and delays. An edge takes one to four times as long as a task,
    which leaves a greedy rule room for error.
    """
    digraph, ratio = nx.DiGraph(), rng.uniform(1, 4)
    for task in range(TASKS):
        seconds = rng.uniform(0.2, 1.8) * rng.uniform(0.5, 1.5, DEVICES)
        digraph.add_node(task, seconds={f"P{device}": time for device, time in enumerate(seconds)})
        for parent in rng.integers(task, size=rng.integers(1, 4)) if task else ():
            digraph.add_edge(int(parent), task, seconds=ratio * rng.uniform(0, 2))
    cluster = pl.Cluster([pl.Device(f"P{device}") for device in range(DEVICES)], transfers="delays")
    return pl.Problem(pl.Graph.from_networkx(digraph), cluster)


class Agent(nn.Module):
    """Messages embed each (task, device) once. At each step, a small network scores the allowed ones."""

    def __init__(self, columns):
        super().__init__()
        self.seconds = [columns["nodes"].index(f"seconds_{device}") for device in range(DEVICES)]
        self.path, self.cut = columns["nodes"].index("path_left"), columns["edges"].index("cut_seconds")
        self.embed, self.pair = nn.Linear(3, WIDTH), nn.Linear(8, WIDTH)
        self.ahead = nn.ModuleList(GINEConv(nn.Linear(WIDTH, WIDTH), edge_dim=1) for _ in range(3))
        self.score = nn.Sequential(nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def encode(self, graphs):
        """(devices, graphs * tasks, width): on each device, a task hears from those that read it."""
        nodes = torch.tensor(np.concatenate([graph.nodes for graph in graphs]))
        edges = torch.tensor(np.concatenate([graph.edge_links + i * TASKS for i, graph in enumerate(graphs)]))
        cuts = torch.tensor(np.concatenate([graph.edges[:, [self.cut]] for graph in graphs]))
        own, mean = nodes[:, self.seconds].T, nodes[:, self.seconds].mean(dim=1)
        x = self.embed(torch.stack(torch.broadcast_tensors(own - mean, mean, 3 * nodes[:, self.path]), dim=2))
        for layer in self.ahead:
            x = x + layer(x, edges.T.flip(0).long(), cuts / 4).tanh()
        return x

    def partners(self, graph):
        """(tasks, tasks): the least that two tasks' common readers must wait for, if the two are apart."""
        cuts = np.zeros((TASKS, TASKS), np.float32)
        cuts[tuple(graph.edge_links.T)] = graph.edges[:, self.cut]
        return np.minimum(cuts[:, None], cuts).sum(axis=2)

    def forward(self, embeddings, node, device, facts):
        own = embeddings.flatten(0, 1).index_select(0, torch.from_numpy(device * embeddings.shape[1] + node))
        return 3 * self.score(own + self.pair(torch.from_numpy(facts)))[:, 0]


def describe(seen, partners):
    """The allowed pairs, with their times against those of the task's other devices and of other tasks."""
    row, op, device = seen["action_mask"].nonzero()
    start, finish, transfer, _ = seen["options"][row, op, device].T
    is_on = np.eye(DEVICES, dtype=np.float32)[seen["placement"]] * seen["op_state"][..., [1]]
    near, free = (partners @ is_on)[row, op, device], seen["device_state"][row, device, 0]
    facts = [over_least(x, row * TASKS + op) for x in (finish, finish - start, transfer, -near)]
    facts += [over_least(start, row), over_least(free, row), start - free, start / 10]
    return row, op, device, np.arcsinh(np.column_stack(facts))


def over_least(values, group):
    """`group` is sorted."""
    _, firsts, place = np.unique(group, return_index=True, return_inverse=True)
    return values - np.minimum.reduceat(values, firsts)[place]


def best_of_each(row, values):
    """The place of each row's highest value."""
    return np.lexsort((-values, row))[np.searchsorted(row, np.arange(row[-1] + 1))]


def draw(rng, row, op, logits):
    return best_of_each(row, logits + rng.gumbel(size=len(row)))


def likeliest(rng, row, op, logits):
    return best_of_each(row, logits)


def any_task(rng, row, op, logits):
    """To show what each choice is worth: a random ready task, on the device that the agent likes for it."""
    return best_of_each(row, logits + 1e6 * rng.random((row[-1] + 1, TASKS))[row, op])


def any_device(rng, row, op, logits):
    return best_of_each(row, (op == op[best_of_each(row, logits)][row]) + rng.random(len(row)))


def play(envs, agent, seeds, choose, rng):
    """Environments with one seed draw one problem. Returns each episode's log-probability and reward."""
    samples, steps = envs.num_envs // len(seeds), []
    seen, _ = envs.reset(seed=np.repeat(seeds, samples).tolist())
    graphs = seen["graph"][::samples]
    embeddings, partners = agent.encode(graphs), np.repeat([*map(agent.partners, graphs)], samples, axis=0)
    for step in range(TASKS):
        row, op, device, facts = describe(seen, partners)
        pairs = row // samples * TASKS + op, device, facts
        with torch.no_grad():
            chosen = choose(rng, row, op, agent(embeddings, *pairs).numpy())
        steps.append((step * envs.num_envs + row, np.bincount(chosen, minlength=len(row)) > 0, *pairs))
        seen, rewards, _, _, _ = envs.step(np.column_stack([op[chosen], device[chosen]]))
    # The gradients come from one more pass, over all steps at once.
    turn, is_chosen, *pairs = map(np.concatenate, zip(*steps, strict=True))
    odds = softmax(agent(embeddings, *pairs), torch.from_numpy(turn))[torch.from_numpy(is_chosen)]
    return odds.log().view(TASKS, -1).sum(dim=0), torch.tensor(rewards)


def train(agent, envs, updates, rng):
    """REINFORCE. The episodes of one graph are each other's baseline."""
    optimizer = torch.optim.Adam(agent.parameters(), 6e-3)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in range(updates):
        log_prob, rewards = play(envs, agent, rng.integers(2**31, size=GRAPHS), draw, rng)
        gains = rewards.log().view(GRAPHS, SAMPLES)
        gains = (gains - gains.mean(dim=1, keepdim=True)).flatten()
        optimizer.zero_grad()
        (-gains / (gains.std() + 1e-6) * log_prob).mean().backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 1.0)
        optimizer.step()
        decay.step()


def speedup(problem, method):
    """As the environment pays it: the time on the best single device over the plan's."""
    return problem.seconds.sum(axis=0).min() / pl.place(problem, method).results["predicted_seconds"]


def main(updates=1000, graphs=200, seed=0):
    torch.manual_seed(seed)
    rng, unseen = np.random.default_rng(seed), 10**6 + np.arange(graphs)
    known, sizes = [task_graph(rng) for _ in range(3 * graphs)], {"max_nodes": TASKS, "max_devices": DEVICES}
    training = gym.make_vec("placement/Schedule-v0", GRAPHS * SAMPLES, problem=known, features=[])
    tests = gym.make_vec("placement/Schedule-v0", graphs, problem=task_graph, features=[], **sizes)
    agent = Agent(training.columns)

    def test(choose):
        return play(tests, agent, unseen, choose, rng)[1].numpy()

    speedups = {"untrained": test(likeliest)}
    train(agent, training, updates, rng)
    speedups |= {"agent": test(likeliest), "random task": test(any_task), "random device": test(any_device)}
    speedups |= {name: [speedup(one, name) for one in tests.problems] for name in ("heft", "cpop", "sweep")}

    print(f"Predicted time over HEFT's on {graphs} unseen graphs, with a 95% interval of the geometric mean")
    over_heft = {}
    for name, own in speedups.items():
        logs = np.log(np.divide(speedups["heft"], own))
        low, over_heft[name], high = np.exp(logs.mean() + np.array([-2, 0, 2]) * logs.std() / graphs**0.5)
        print(f"{name:14} {over_heft[name]:.3f} ({low:.3f} to {high:.3f}), faster on {(logs < -1e-9).sum()}")
    return over_heft


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*map(int, sys.argv[1:]))
