"""Train with an encoder of your own. Run it from the project's folder: python examples/custom_encoder.py"""

from torch import nn
from torch_geometric.nn import SAGEConv

import placement as pl


class TwoWaySage(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.down = nn.ModuleList(SAGEConv(width, width) for _ in range(layers))
        self.up = nn.ModuleList(SAGEConv(width, width) for _ in range(layers))

    def forward(self, x, graph):  # x is (nodes, width), and so is the result
        for down, up in zip(self.down, self.up, strict=True):
            x = x + (down(x, graph.edges) + up(x, graph.reversed_edges)).relu()
        return x


if __name__ == "__main__":
    cluster = pl.load_cluster("examples/clusters/four-gpus.toml")
    problem = pl.Problem(pl.load_graph("family:towers/train/0/40"), cluster)
    policy = pl.train([problem], "structure-aware", encoder=TwoWaySage, updates=20)
    for method in ("single", policy):
        print(f"{method}: {pl.place(problem, method).results['predicted_seconds'] * 1e3:.2f} ms predicted")
