"""Ranking data whose right order is known."""

from dataclasses import replace

import numpy as np

from placement.rank.configs import ConfigGraph

CONVOLUTION, COPY = 1, 2


def layout_graph(seed=0, nodes=12, count=60):
    """A chain with every third node configurable. Value 1 slows a convolution, and speeds a copy up."""
    random = np.random.default_rng(seed)
    config_nodes = np.arange(1, nodes, 3)
    opcodes = np.zeros(nodes, np.int64)
    opcodes[config_nodes] = random.permutation(np.resize([CONVOLUTION, COPY], len(config_nodes)))
    configs = np.full((count, len(config_nodes), 3), -1, np.int8)
    configs[..., :2] = random.integers(2, size=(count, len(config_nodes), 2))
    effects = np.where(opcodes[config_nodes] == CONVOLUTION, 300.0, -100.0)
    return ConfigGraph(
        name=f"chain{seed}",
        node_features=np.column_stack([random.choice([1, 8e8], nodes), np.ones(nodes)]).astype(np.float32),
        opcodes=opcodes,
        edges=np.column_stack([np.arange(1, nodes), np.arange(nodes - 1)]),
        configs=configs,
        config_nodes=config_nodes,
        runtimes=5e9 + configs[..., 0] @ effects,  # float32 could not tell these apart
    )


def tile_graph(seed=0, count=20):
    """A larger first column is faster."""
    configs = np.random.default_rng(seed).integers(1, 500, (count, 2)).astype(np.float32)
    runtimes = np.rint(1e6 / configs[:, 0].astype(float))
    return replace(layout_graph(seed, 4 + seed % 10), configs=configs, config_nodes=None, runtimes=runtimes)


def arrays_of(graph):
    """As the dataset stores it."""
    arrays = {
        "node_feat": graph.node_features,
        "node_opcode": graph.opcodes.astype(np.uint8),
        "edge_index": graph.edges,
        "config_runtime": graph.runtimes.astype(np.int64),
    }
    if graph.kind == "tile":
        return arrays | {
            "config_feat": graph.configs,
            "config_runtime_normalizers": np.full(len(graph), 1000),
        }
    return arrays | {
        "node_config_feat": graph.configs.astype(np.float32),
        "node_config_ids": graph.config_nodes,
    }


def write(path, graph, **changes):
    """A change to None leaves the key out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(path, **{k: v for k, v in (arrays_of(graph) | changes).items() if v is not None})
    return path
