"""Two PyTorch towers under one head: placement place examples/models/towers.py:build -o plan.json"""

import torch
from torch import nn


class Towers(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.document = nn.LSTM(width, width, 2), nn.LSTM(width, width, 2)
        self.head = nn.Linear(2 * width, 10)

    def forward(self, query: torch.Tensor, document: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([self.query(query)[0][-1], self.document(document)[0][-1]], dim=-1))


def build(steps: int = 200, width: int = 128) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    """`--dim steps=50` sets a parameter."""
    return Towers(width).eval(), (torch.randn(steps, 1, width), torch.randn(steps, 1, width))
