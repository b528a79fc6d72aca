"""From a forward graph to one step of training."""

from dataclasses import replace

from placement.graphs.graph import Graph, Op, Source, Tensor, check_size

PREFIX = "step:"


def training_step(graph: Graph) -> Graph:
    """The graph, and a backward op for each of its ops that is kept on the same device.

    A backward op reads what its forward op read and the gradients of what it made. It takes its recorded
    time; without one, twice the forward time if the op has weights, since they need a gradient too.
    """
    check_size(2 * len(graph))
    tensors, weights = list(graph.tensors.values()), dict(graph.weights)
    suffix = "/grad"
    while any(suffix in name for names in (graph.position, graph.tensors, weights) for name in names):
        suffix += "_"
    weights |= {name + suffix: nbytes for name, nbytes in graph.weights.items()}
    gradients: dict[str, list[str]] = {made: [] for op in graph.ops for made in op.outputs}
    forward = [op if op.group is not None else replace(op, group=op.name + suffix) for op in graph.ops]
    outputs = set(graph.outputs)
    backward = []
    for op in reversed(forward):
        # Nothing sends a gradient for a model output: the backward pass starts from its value.
        seeds = [made for made in op.outputs if made in outputs or not gradients[made]]
        received = [gradient for made in op.outputs for gradient in gradients[made]]
        sent: list[Tensor] = []
        for name in dict.fromkeys(op.inputs):
            if name in gradients:
                sent.append(replace(graph.tensors[name], name=f"{op.name}{suffix}/{len(sent)}"))
                gradients[name].append(sent[-1].name)
        tensors += sent
        backward.append(_backward_op(op, suffix, (*seeds, *received), tuple(x.name for x in sent)))
    old = graph.source
    origin = old.origin and PREFIX + old.origin
    source = Source("training step", None, origin, old.dims, old.cluster, old.notes, saved=old.saved)
    name = PREFIX + graph.name
    return Graph(
        forward + backward, tensors, weights=weights, outputs=graph.outputs, name=name, source=source
    )


def _backward_op(op: Op, suffix: str, received: tuple[str, ...], sent: tuple[str, ...]) -> Op:
    factor = 2 if op.weights else 1
    return Op(
        op.name + suffix,
        f"{op.type}Grad",
        (*op.inputs, *received),
        sent,
        (*op.weights, *(name + suffix for name in op.weights)),
        flops=_times(factor, op.flops),
        seconds=op.backward_seconds if op.backward_seconds is not None else _times(factor, op.seconds),
        host_seconds=_times(factor, op.host_seconds),
        host_only=op.host_only,
        group=op.group,
        device_seconds=op.device_seconds and {name: factor * x for name, x in op.device_seconds.items()},
    )


def _times(factor: int, amount: float | None) -> float | None:
    return None if amount is None else factor * amount
