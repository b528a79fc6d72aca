"""Whether an ONNX graph shows that the rows of a batch are independent."""
