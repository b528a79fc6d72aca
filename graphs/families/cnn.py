"""Convolutional networks: residual and densely connected blocks, Inception modules, and searched cells."""

from collections.abc import Callable, Sequence

from placement.graphs.families.builder import Builder, shape_of
from placement.graphs.graph import Tensor

HEAD_OPS = 2

# From the last two feature maps, a channel count and a stride, to the next feature map.
Block = Callable[[Tensor, Tensor, int, int], Tensor]


def resnet(b: Builder) -> None:
    bottleneck, squeeze = b.rng.random() < 0.6, b.rng.random() < 0.25

    def block(_: Tensor, x: Tensor, channels: int, stride: int) -> Tensor:
        if bottleneck:
            y = _layer(b, _layer(b, x, channels // 4), channels // 4, (3, 3), stride)
            y = b.follow(_conv(b, y, channels), "BatchNorm")
        else:
            y = b.follow(_conv(b, _layer(b, x, channels, (3, 3), stride), channels, (3, 3)), "BatchNorm")
        if squeeze:
            gate = b.dense(b.dense(_global_pool(b, y), channels // 8, "ReLU"), channels, "Sigmoid")
            y = b.op("Multiply", [y, gate])
        if shape_of(x) != shape_of(y):
            x = b.follow(_conv(b, x, channels, stride=stride), "BatchNorm")
        return b.follow(b.op("Add", [y, x]), "ReLU")

    _network(b, block, b.width(128, 384, 32) if bottleneck else b.width(48, 128, 16))


def densenet(b: Builder) -> None:
    growth = b.width(16, 48)

    def block(_: Tensor, x: Tensor, channels: int, stride: int) -> Tensor:
        if stride > 1 or shape_of(x)[1] > 4 * channels:
            return _pool(b, _layer(b, x, channels), stride)
        y = _layer(b, b.follow(x, "BatchNorm", "ReLU"), 4 * growth)
        return b.concat([x, _conv(b, y, growth, (3, 3))], 1)

    _network(b, block, b.width(64, 128))


def inception(b: Builder) -> None:
    residual = b.rng.random() < 0.25
    recipes: dict[tuple[int, int], list[tuple[int, list[tuple[int, int]], bool]]] = {}

    def draw_branch(channels: int, depth: int) -> tuple[int, list[tuple[int, int]], bool]:
        side = b.rng.choice([3, 3, 5, 7])
        pair = [(1, side), (side, 1)] if side == 7 or b.rng.random() < 0.3 else [(side, side), (3, 3)]
        return b.width(channels // 6, channels // 2), (pair * 2)[:depth], depth > 0 and b.rng.random() < 0.15

    def block(_: Tensor, x: Tensor, channels: int, stride: int) -> Tensor:
        if (channels, stride) not in recipes:  # the modules of one resolution repeat
            depths = [0, b.rng.randint(1, 2), b.rng.randint(2, 4), b.rng.randint(1, 3)]
            kept = depths[: b.rng.choice([2, 3, 3, 3, 4] if b.size > 60 else [2, 3])]
            recipes[channels, stride] = [draw_branch(channels, depth) for depth in kept]
        ends = []
        for width, kernels, forks in recipes[channels, stride]:
            y = _layer(b, x, width, stride=1 if kernels else stride)
            for number, kernel in enumerate(kernels, 1):
                y = _layer(b, y, width, kernel, stride if number == len(kernels) else 1)
            if forks:
                y = b.concat([_layer(b, y, width, (1, 3)), _layer(b, y, width, (3, 1))], 1)
            ends.append(y)
        if residual and stride == 1:
            return b.follow(b.op("Add", [x, _conv(b, b.concat(ends, 1), shape_of(x)[1])]), "ReLU")
        pooled = _pool(b, x, stride)
        return b.concat([*ends, pooled if stride > 1 else _layer(b, pooled, channels // 4)], 1)

    _network(b, block, b.width(128, 384, 32))


def cells(b: Builder) -> None:
    """A normal and a reducing cell drawn from the space of architecture search, then stacked."""
    nodes = b.rng.randint(4, 6) if b.size >= 250 else b.rng.randint(2, 3 if b.size < 60 else 5)
    choices = ["separable3", "separable3", "separable5", "separable7", "pool", "pool", "identity", "conv"]

    def draw_edge(node: int) -> tuple[int, str]:
        return b.rng.randrange(2 if b.rng.random() < 0.5 else node + 2), b.rng.choice(choices)

    recipes = {stride: [(draw_edge(node), draw_edge(node)) for node in range(nodes)] for stride in (1, 2)}

    def apply(x: Tensor, choice: str, stride: int) -> Tensor:
        channels = shape_of(x)[1]
        if choice == "pool":
            return _pool(b, x, stride)
        if choice == "conv":
            return _layer(b, x, channels, (3, 3), stride)
        if choice == "identity":
            return x if stride == 1 else _layer(b, x, channels, stride=stride)
        for step in (stride,) if b.size < 250 else (stride, 1):
            x = _conv(b, b.follow(x, "ReLU"), channels, (int(choice[-1]),) * 2, step, depthwise=True)
            x = b.follow(_conv(b, x, channels), "BatchNorm")
        return x

    def block(before: Tensor, x: Tensor, channels: int, stride: int) -> Tensor:
        shrink = round(shape_of(before)[2] / shape_of(x)[2])
        states = [_layer(b, before, channels, stride=shrink), _layer(b, x, channels)]
        for edges in recipes[stride]:
            pair = [apply(states[source], choice, stride if source < 2 else 1) for source, choice in edges]
            states.append(b.op("Add", pair))
        read = {source for edges in recipes[stride] for source, _ in edges}
        loose = [i for i in range(len(states)) if i not in read]
        return b.concat([apply(states[i], "identity", stride if i < 2 else 1) for i in loose], 1)

    _network(b, block, b.width(24, 128))


def _network(b: Builder, block: Block, channels: int) -> None:
    """A stem, blocks that halve the resolution and double the channels a few times, and a classifier."""
    side = b.rng.randrange(128, 321, 16)
    x = _layer(b, b.input(b.width(8, 128), 3, side, side), b.width(24, 64), (3, 3), 2)
    for _ in range(0 if b.size < 100 else b.rng.randint(0, 3)):
        x = _layer(b, x, b.width(32, 96), (3, 3))
    x = _pool(b, x, 2)
    if b.rng.random() < 0.5 and b.size >= 100:
        x = _pool(b, _layer(b, x, b.width(96, 192), (3, 3)), 2)
    before, levels, level, block_ops = x, b.rng.randint(3, 4), 0, 0
    while not block_ops or b.wants_more(block_ops, HEAD_OPS):
        reduces = block_ops > 0 and b.progress * levels >= level + 1 and level + 1 < levels
        level += reduces
        start = len(b.ops)
        before, x = x, block(before, x, channels << level, 2 if reduces else 1)
        block_ops = len(b.ops) - start
    b.dense(_global_pool(b, x), 1000)


def _conv(
    b: Builder,
    x: Tensor,
    channels: int,
    kernel: Sequence[int] = (1, 1),
    stride: int = 1,
    depthwise: bool = False,
) -> Tensor:
    batch, depth, side, _ = shape_of(x)
    side = -(-side // stride)
    parameters = channels * kernel[0] * kernel[1] * (1 if depthwise else depth)
    flops = 2 * batch * side * side * parameters
    kind = "DepthwiseConv" if depthwise else "Conv"
    return b.op(kind, [x], (batch, channels, side, side), flops=flops, parameters=parameters)


def _layer(b: Builder, x: Tensor, channels: int, kernel: Sequence[int] = (1, 1), stride: int = 1) -> Tensor:
    return b.follow(_conv(b, x, channels, kernel, stride), "BatchNorm", "ReLU")


def _pool(b: Builder, x: Tensor, stride: int) -> Tensor:
    batch, depth, side, _ = shape_of(x)
    side = -(-side // stride)
    return b.op("Pool", [x], (batch, depth, side, side), flops=9 * batch * depth * side * side)


def _global_pool(b: Builder, x: Tensor) -> Tensor:
    return b.op("GlobalPool", [x], shape_of(x)[:2])
