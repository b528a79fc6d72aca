"""ONNX and OpenVINO models: reading them as graphs, and cutting runnable pieces out of them."""

from placement.graphs.models.pieces import (
    Piece,
    cut,
    join_openvino,
    node_owners,
    onnx_source,
    to_openvino,
    whole,
)

__all__ = ["Piece", "cut", "join_openvino", "node_owners", "onnx_source", "to_openvino", "whole"]
