"""Image classifiers at batch 1: ResNet-50 (He et al., 2016) and Inception-v3 (Szegedy et al., 2016).

Batch normalisation is folded into each convolution's bias, as exporters do for inference.
"""

from typing import NamedTuple

import onnx

from placement.graphs.zoo.builder import OnnxBuilder

CLASSES = 1000


class Maps(NamedTuple):
    name: str
    channels: int


class Convolutions(OnnxBuilder):
    def linear_conv(
        self, x: Maps, channels: int, kernel: tuple[int, int], stride: int, padded: bool, gain: float
    ) -> str:
        spread = gain * (x.channels * kernel[0] * kernel[1]) ** -0.5
        weights = (
            self.weight(channels, x.channels, *kernel, spread=spread),
            self.weight(channels, spread=0.02),
        )
        pads = [size // 2 * padded for size in kernel * 2]
        return self.op("Conv", x.name, *weights, kernel_shape=kernel, strides=[stride] * 2, pads=pads)

    def conv(self, x: Maps, channels: int, *kernel: int, stride: int = 1, padded: bool = True) -> Maps:
        """With its ReLU, and scaled to keep the input's power. One kernel size means a square."""
        linear = self.linear_conv(x, channels, (kernel[0], kernel[-1]), stride, padded, gain=2**0.5)
        return Maps(self.op("Relu", linear), channels)

    def halve(self, x: Maps, pad: int = 0) -> Maps:
        pooled = self.op("MaxPool", x.name, kernel_shape=[3, 3], strides=[2, 2], pads=[pad] * 4)
        return Maps(pooled, x.channels)

    def blur(self, x: Maps) -> Maps:
        pooled = self.op("AveragePool", x.name, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
        return Maps(pooled, x.channels)

    def concat(self, *parts: Maps) -> Maps:
        joined = self.op("Concat", *(part.name for part in parts), axis=1)
        return Maps(joined, sum(part.channels for part in parts))

    def classify(self, x: Maps) -> onnx.ModelProto:
        with self.scope("head"):
            self.dense(self.op("Flatten", self.op("GlobalAveragePool", x.name)), x.channels, CLASSES)
        self.output("logits", [1, CLASSES])
        return self.model


def resnet50() -> onnx.ModelProto:
    b = Convolutions("resnet50")
    with b.scope("stem"):
        x = b.halve(b.conv(Maps(b.input("image", [1, 3, 224, 224]), 3), 64, 7, stride=2), pad=1)
    for level, (width, blocks) in enumerate(((64, 3), (128, 4), (256, 6), (512, 3)), 1):
        for block in range(blocks):
            stride = 2 if block == 0 and level > 1 else 1
            with b.scope(f"layer{level}/block{block}"):
                narrow = b.conv(b.conv(x, width, 1), width, 3, stride=stride)
                # A small gain, or the sum would double its power in every block.
                change = b.linear_conv(narrow, 4 * width, (1, 1), 1, False, gain=0.3)
                skip = x.name if block else b.linear_conv(x, 4 * width, (1, 1), stride, False, gain=1)
                x = Maps(b.op("Relu", b.op("Add", change, skip)), 4 * width)
    return b.classify(x)


def _block_35(b: Convolutions, x: Maps, pooled: int) -> Maps:
    return b.concat(
        b.conv(x, 64, 1),
        b.conv(b.conv(x, 48, 1), 64, 5),
        b.conv(b.conv(b.conv(x, 64, 1), 96, 3), 96, 3),
        b.conv(b.blur(x), pooled, 1),
    )


def _reduce_35(b: Convolutions, x: Maps) -> Maps:
    deep = b.conv(b.conv(b.conv(x, 64, 1), 96, 3), 96, 3, stride=2, padded=False)
    return b.concat(b.conv(x, 384, 3, stride=2, padded=False), deep, b.halve(x))


def _block_17(b: Convolutions, x: Maps, width: int) -> Maps:
    short = b.conv(b.conv(b.conv(x, width, 1), width, 1, 7), 192, 7, 1)
    deep = b.conv(b.conv(b.conv(x, width, 1), width, 7, 1), width, 1, 7)
    deep = b.conv(b.conv(deep, width, 7, 1), 192, 1, 7)
    return b.concat(b.conv(x, 192, 1), short, deep, b.conv(b.blur(x), 192, 1))


def _reduce_17(b: Convolutions, x: Maps) -> Maps:
    short = b.conv(b.conv(x, 192, 1), 320, 3, stride=2, padded=False)
    deep = b.conv(b.conv(b.conv(x, 192, 1), 192, 1, 7), 192, 7, 1)
    return b.concat(short, b.conv(deep, 192, 3, stride=2, padded=False), b.halve(x))


def _block_8(b: Convolutions, x: Maps) -> Maps:
    short, deep = b.conv(x, 384, 1), b.conv(b.conv(x, 448, 1), 384, 3)
    forks = [b.conv(stem, 384, *kernel) for stem in (short, deep) for kernel in ((1, 3), (3, 1))]
    return b.concat(b.conv(x, 320, 1), *forks, b.conv(b.blur(x), 192, 1))


def inception_v3() -> onnx.ModelProto:
    """Each kind of block is named by the side of its feature maps."""
    b = Convolutions("inception-v3")
    with b.scope("stem"):
        x = b.conv(Maps(b.input("image", [1, 3, 299, 299]), 3), 32, 3, stride=2, padded=False)
        x = b.halve(b.conv(b.conv(x, 32, 3, padded=False), 64, 3))
        x = b.halve(b.conv(b.conv(x, 80, 1), 192, 3, padded=False))
    for name, pooled in (("5b", 32), ("5c", 64), ("5d", 64)):
        with b.scope(f"mixed_{name}"):
            x = _block_35(b, x, pooled)
    with b.scope("mixed_6a"):
        x = _reduce_35(b, x)
    for name, width in (("6b", 128), ("6c", 160), ("6d", 160), ("6e", 192)):
        with b.scope(f"mixed_{name}"):
            x = _block_17(b, x, width)
    with b.scope("mixed_7a"):
        x = _reduce_17(b, x)
    for name in ("7b", "7c"):
        with b.scope(f"mixed_{name}"):
            x = _block_8(b, x)
    return b.classify(x)
