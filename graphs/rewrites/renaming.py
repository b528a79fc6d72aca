"""Copies of ONNX nodes under other names."""

from collections.abc import Callable

import onnx

from placement.graphs.formats.onnx.walk import rename_values


def renamed(node: onnx.NodeProto, prefix: str, rename: Callable[[str], str]) -> onnx.NodeProto:
    """`prefix` goes before the node's name, and `rename` maps each value's, also inside subgraphs."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.name = prefix + node.name
    rename_values(copy, rename)
    return copy
