"""PyTorch models for tests, each as (module, args, kwargs). It imports nothing of this project."""

import torch
from torch import nn


class Tied(nn.Module):
    """A 4 MB embedding that is also the head, with a bare parameter and a buffer on the root."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10_000, 100)
        self.blocks = nn.ModuleList(Block(100) for _ in range(2))
        self.head = nn.Linear(100, 10_000, bias=False)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.full((100,), 1.5))
        self.register_buffer("shift", torch.arange(100.0) / 100)
        self.spare = nn.Linear(2, 2)

    def forward(self, ids):
        x = self.embed(ids) * self.gain + self.shift
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.down(self.up(x).relu_())


class Skip(nn.Module):
    """The root adds its two children's outputs, so nothing would move one to the other."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.left(x) + self.right(x)


class Mutating(nn.Module):
    """Writes through a view, to an input, to a buffer and to batch statistics."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, *, seen, scale=2, extra=None):
        y = self.linear(x)
        before = y * 1
        y[:, :2].mul_(scale)
        old_total = self.total + 0
        self.total += y.sum(0)
        seen.add_(1)
        ramp = torch.arange(4, device=x.device)
        return {"y": self.norm(y) + ramp, "rest": (before, old_total, None), "x": x}


def _seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build()


def tied():
    return _seeded(lambda: (Tied().eval(), (torch.tensor([[3, 9_999, 42]]),), {}))


def skip():
    return _seeded(lambda: (Skip(), (torch.randn(2, 4),), {}))


def mutating():
    return _seeded(lambda: (Mutating(), (torch.randn(3, 4),), {"seen": torch.zeros(2), "scale": 3}))


IDS = torch.tensor([[5, 17, 3, 41, 8, 2]])
MASK = torch.tensor([[1, 1, 1, 1, 0, 0]])


def distilbert():
    from transformers import DistilBertConfig, DistilBertModel

    config = DistilBertConfig(vocab_size=50, dim=16, n_layers=2, n_heads=2, hidden_dim=32)
    return _seeded(lambda: DistilBertModel(config)).eval(), (IDS,), {"attention_mask": MASK}


def distilgpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return _seeded(lambda: GPT2LMHeadModel(config)).eval(), (IDS,), {"use_cache": False}


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_decoder_layers=1, num_heads=2
    )
    kwargs = {"input_ids": IDS, "attention_mask": MASK, "decoder_input_ids": IDS[:, :3], "use_cache": False}
    return _seeded(lambda: T5ForConditionalGeneration(config)).eval(), (), kwargs
