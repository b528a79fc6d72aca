"""ONNX models: their graph, what holds of their values, and the sub-models cut from them."""
