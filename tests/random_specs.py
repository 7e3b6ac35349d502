"""Seeded random specs that the checker accepts."""

import random

from modspec import SpecError
from support import check

ACTIVATIONS = ["ReLU", "Abs", "GELU", "GELU(tanh = true)", "SiLU", "Tanh", "Sigmoid", "Identity"]
INPUTS = {"float[?time, 6]": "", "float[3, 4]": "", "index[?time]": "Embed(9, 4) >> "}


class Writer:
    """Each part maps [time, any width] to [time, the width asked for]."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.modules = []
        self.labels = 0

    def spec(self):
        input, start = self.random.choice(list(INPUTS.items()))
        stages = self.stages(self.random.randint(2, 4), 3)
        return self.source(input, start + " >> ".join(stages))

    def source(self, input, body):
        return "\n".join([f"input data: {input}", *self.modules, f"model Net = {body}"])

    def stages(self, count, depth):
        return [self.part(self.width(), depth) for _ in range(count)]

    def width(self):
        return self.random.choice([4, 8, 12])

    def part(self, width, depth):
        kinds = [self.linear, self.series, self.sum, self.repeat, self.module, self.attention]
        text = self.random.choice(kinds if depth else kinds[:1])(width, depth - 1)
        if self.random.random() < 0.4:
            self.labels += 1
            return f"(n{self.labels}: ({text}))"
        return f"({text})"

    def modifiers(self):
        return self.random.choice(
            ["", "", "", ", mass = 2", ", mass = 0.3", ", mass = 0", ", sensitivity = 1.5"]
        )

    def linear(self, width, _):
        bias = self.random.choice(["", "", ", bias = true"])
        after = self.random.choice([*ACTIVATIONS, "RMSNorm", "Bias", "Rope"])
        return f"Linear({width}{bias}{self.modifiers()}) >> {after}"

    def series(self, width, depth):
        return f"{self.part(self.width(), depth)} >> {self.part(width, depth)}"

    def sum(self, width, depth):
        a, b, c = (self.part(width, depth) for _ in range(3))
        return self.random.choice([f"{a} / 2 - {b} * 0.5", f"-{a} / 3 + ({b} - {c}) / 3"])

    def repeat(self, width, depth):
        count, body = self.random.randint(1, 3), self.part(width, depth)
        if self.random.random() < 0.5:
            return f"Repeat({count}, {body}{self.modifiers()})"
        return f"Linear({width}) >> Repeat({count}, Residual(1 / 4, {body}){self.modifiers()})"

    def module(self, width, depth):
        body, argument = self.part(width, depth), self.part(self.width(), 0)
        name = f"M{len(self.modules)}"
        self.modules.append(f"module {name}(f) = f >> {body}")
        call = f"{name}({argument}{self.modifiers()})"
        return self.random.choice([call, f"{call} >> {call}"])

    def attention(self, width, depth):
        q, k, v = (f"{self.part(width, 0)} >> Heads(2)" for _ in range(3))
        causal, scale = self.random.choice(["true", "false"]), self.random.choice([1, 2.5])
        return f"({q}, {k}, {v}) >> Attend({causal}, {scale}) / 3 >> MergeHeads"


def accepted(source):
    try:
        return check(source)
    except SpecError:
        return None


def random_spec(seed):
    """The source and the report of the first accepted spec that this seed leads to."""
    writer = Writer(seed)
    while not (report := accepted(source := writer.spec())):
        writer.modules = []
    return source, report
