"""The arithmetic in an exported ATen op, by PyTorch's own counter where that knows the op."""

import math
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

LOOKUPS = {"embedding", "index", "index_select", "gather"}
# What a dimension that depends on the data counts as, when nothing bounds it.
GUESSED_SIZE = 1024


def bound_of(size: int | torch.SymInt) -> int | None:
    if isinstance(size, int):
        return size
    upper = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(upper) if upper.is_Integer and upper < 2**40 else None


def size_of(size: int | torch.SymInt) -> int:
    return GUESSED_SIZE if (bound := bound_of(size)) is None else bound


def _elements(value: Any) -> list[int]:
    tensors = [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    return [math.prod(map(size_of, tensor.shape)) for tensor in tensors]


def _settings(node: Node) -> dict[str, Any]:
    target: Any = node.target
    defaults = {parameter.name: parameter.default_value for parameter in target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def _unmasked_share(node: Node) -> float:
    """Fused attention skips the half of its scores that a causal mask hides."""
    return 0.5 if _settings(node).get("is_causal") else 1.0


def is_random(node: Node) -> bool:
    """Dropout and attention are marked as random even when they are set not to be."""
    target: Any = node.target
    if torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
        return False
    settings = _settings(node)
    return all(settings.get(key, True) for key in ("train", "training", "dropout", "dropout_p"))


class FlopCounter:
    def __init__(self) -> None:
        self._products: dict[str, int | None] = {}

    def count(self, node: Node) -> tuple[float | None, bool]:
        """The op's FLOPs, None if they are unknown, and whether it is light."""
        target: Any = node.target
        made = sum(_elements(node.meta.get("val")))
        read = _elements([source.meta.get("val") for source in node.all_input_nodes])
        if "grouped_mm" in str(target):  # each row meets one expert's matrix
            rows, matrices = (arg.meta["val"] for arg in node.all_input_nodes[:2])
            if matrices.ndim == 3:
                return 2.0 * made * size_of(rows.shape[-1]), False
        if getattr(target, "namespace", "aten") not in ("aten", "prims"):
            return None, False
        if not isinstance(target, torch._ops.OpOverload):  # arithmetic on sizes
            return 0.0, False
        if target.is_view or target is torch.ops.aten._unsafe_view.default or not read:
            return 0.0, True
        if torch.Tag.pointwise in target.tags or target.overloadpacket.__name__ in LOOKUPS:
            return float(made), True
        if products := self._count_products(node):
            return products * _unmasked_share(node), False
        return float(max(made, *read)), max(read) <= 2 * made

    def _count_products(self, node: Node) -> int | None:
        def hollow(source: Node) -> Any:
            value = source.meta.get("val")
            if isinstance(value, torch.Tensor):
                return torch.empty(list(map(size_of, value.shape)), dtype=value.dtype, device="meta")
            return size_of(value) if isinstance(value, torch.SymInt) else value

        target: Any = node.target
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), hollow)
        key = repr((target, args, kwargs))
        if key not in self._products:
            try:
                with FlopCounterMode(display=False) as counter:
                    target(*args, **kwargs)
                self._products[key] = counter.get_total_flops()
            except Exception:  # it needs real values, as `nonzero` does, and is no product
                self._products[key] = None
        return self._products[key]
