"""Whether an ONNX graph shows that the rows of a batch are independent.

They are if nothing reduces, sorts, scans or indexes across the batch, and its size reaches only shapes.
"""
