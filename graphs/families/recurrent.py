"""Unrolled recurrent networks. All steps of a layer share its weights."""

from placement.graphs.families.builder import Builder, shape_of, values
from placement.graphs.graph import Tensor


class Stack:
    """LSTM layers, one above another, and the state that each carries to its next step."""

    def __init__(self, b: Builder, name: str, layers: int, batch: int, width: int) -> None:
        self.b, self.name, self.width = b, name, width
        self.hidden = [b.input(batch, width) for _ in range(layers)]
        self.cells = list(self.hidden)

    def step(self, *inputs: Tensor) -> Tensor:
        b, width = self.b, self.width
        for layer, hidden in enumerate(self.hidden):
            read = [*inputs, hidden]
            batch = shape_of(hidden)[0]
            parameters = 4 * width * sum(shape_of(x)[1] for x in read)
            kind, shape = ("LSTMCell", (batch, width)) if b.fused else ("MatMul", (batch, 4 * width))
            flops, shared = 2 * batch * parameters, f"{self.name}{layer}"
            made = b.op(kind, read, shape, flops=flops, parameters=parameters, shared=shared)
            if not b.fused:
                gates = b.op("Sigmoid", [made])
                self.cells[layer] = b.op("CellUpdate", [self.cells[layer], gates])
                made = b.op("Multiply", [self.cells[layer], gates])
            self.hidden[layer] = made
            inputs = (made,)
        return inputs[0]


def rnnlm(b: Builder) -> None:
    layers, batch, width, vocabulary = _dimensions(b)
    stack = Stack(b, "layer", layers, batch, width)
    losses: list[Tensor] = []
    while not losses or b.wants_more(len(b.ops) // len(losses), 1):
        top = stack.step(b.embed(b.input(batch), vocabulary, width, "embedding"))
        losses.append(_word_loss(b, top, vocabulary))
    b.op("Add", losses)


def nmt(b: Builder) -> None:
    """An encoder, and a decoder that attends to all its steps. A long graph has several sentences."""
    layers, batch, width, vocabulary = _dimensions(b)
    feeds_context = b.rng.random() < 0.5
    ops_per_word = 2 * layers + 6 if b.fused else 8 * layers + 9
    words = max(2, round(b.size / ops_per_word))
    sentences = -(-words // 100)
    losses = []
    for _ in range(sentences):
        encoder = Stack(b, "encoder", layers, batch, width)
        states = [
            encoder.step(b.embed(b.input(batch), vocabulary, width, "source"))
            for _ in range(words // sentences)
        ]
        memory = b.op("Concat", states, (batch, len(states), width))
        decoder = Stack(b, "decoder", layers, batch, width)
        decoder.hidden, decoder.cells = encoder.hidden, encoder.cells
        context = states[-1]
        for _ in states:
            word = b.embed(b.input(batch), vocabulary, width, "target")
            top = decoder.step(word, context) if feeds_context else decoder.step(word)
            query = b.dense(top, width, shared="query")
            if b.fused:
                context = b.op("Attention", [query, memory], flops=4 * values(memory))
            else:
                scores = b.op("MatMul", [query, memory], (batch, len(states)), flops=2 * values(memory))
                focus = b.op("Softmax", [scores])
                context = b.op("MatMul", [focus, memory], (batch, width), flops=2 * values(memory))
            losses.append(_word_loss(b, b.op("Add", [top, context]) if not b.fused else context, vocabulary))
    b.op("Add", losses)


def _dimensions(b: Builder) -> tuple[int, int, int, int]:
    layers = b.rng.choice([2, 2, 3, 4, 4, 8] if b.size >= 300 else [2, 3, 4] if b.size >= 60 else [2, 3])
    return layers, b.width(32, 256), b.width(512, 2048, 64), b.width(4_000, 32_000)


def _word_loss(b: Builder, x: Tensor, vocabulary: int) -> Tensor:
    return b.op("CrossEntropy", [b.dense(x, vocabulary, shared="projection")], shape_of(x)[:1])
