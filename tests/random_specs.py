"""Seeded random specs that the checker accepts. Between them they use every primitive."""

import random

from modspec import SpecError
from support import check

SMOOTH = [
    "GELU", "GELU(tanh = true)", "SiLU", "Tanh", "Sigmoid", "Identity", "RMSNorm", "Bias", "Gain",
    "Rope", "RMSNorm(eps = 1)", "LayerNorm(eps = 0.5)", "Softmax", "Softcap(0.5)", "SquaredReLU",
    "Dropout(0.1)", 'Custom("torch.sin", lipschitz = 1, curvature = 4)', "Sin",
    "Tanh >> Exp", "(1 - Identity)", "Identity * Broadcast(Linear(1))", "Mish",
    "LogSoftmax",
]  # fmt: skip
KINKED = ["ReLU", "Abs", "LeakyReLU(0.2)", "ELU"] * 2
IMAGE_STAGES = [
    "Conv2d(4, (1, 3), padding = 1)", "Conv2d(4, 2, padding = 1, groups = 2, per_tap = true)",
    "Conv2d(6, 2, stride = 2, padding = 2, dilation = 2, bias = true)", "AvgPool(2)",
    "Upsample(2)", "MaxPool(2, stride = 1)", "RMSNorm(eps = 1) >> Gain", "GroupNorm(2, eps = 1)",
    "BatchNorm(eps = 1)", "ConvTranspose2d(4, 3, stride = 2, padding = 1, extra = 1, bias = true)",
]  # fmt: skip
IMAGE_ENDS = [
    " >> Flatten >> Unflatten(2, 1)", " >> Transpose >> Mean", " >> Unpatches(2, rows = 1)",
    " >> Linear(4) >> (Parameter(4), Identity) >> Append >> (Identity, Tanh) >> Dot",
]  # fmt: skip


class Writer:
    """Each part maps [time, any width] to [time, the width asked for]."""

    def __init__(self, seed, *, smooth=False, modifiers=None, routed=True):
        """Routing makes the output jump, so no search of slopes can have it."""
        self.routed = routed and not smooth
        self.random = random.Random(seed)
        self.smooth = smooth
        self.modifier_choices = modifiers or [
            *[""] * 3, ", mass = 2", ", mass = 0.3", ", mass = 0", ", sensitivity = 1.5"
        ]  # fmt: skip
        self.declarations = []
        self.names = 0
        self.time = "?time"

    def spec(self, depth=3):
        self.declarations, self.time, end = [], "?time", ""
        kind = self.random.choice(["float", "float", "index", "image"])
        input, start = "float[?time, 6]", ""
        if kind == "index":
            self.declarations.append("shared table = Embed(9, 4)")
            input, start = "index[?time]", "(table + Positions(7, 4)) / 2 >> "
            end = self.random.choice(["", " >> Linear(4) >> Unembed(table)"])
        elif kind == "image":
            choices = [s for s in IMAGE_STAGES if not (self.smooth and "Max" in s)]
            stages = self.random.sample(choices, 2)
            input, start, self.time = (
                "image[2, 4, 4]",
                f"{' >> '.join(stages)} >> Patches(1) >> ",
                "",
            )
            end = self.random.choice(IMAGE_ENDS)
        else:
            end = self.random.choice(["", " >> Mean(mask = keep)", " >> Select(-1, mask = keep)"])
        return self.source(input, start, " >> ".join(self.stages(2, depth)) + end)

    def source(self, input, start, body):
        rest = "\n".join([*self.declarations, f"model Net = {start}{body}"])
        mask = " input keep: mask[?time]" * ("keep" in rest)
        return f"input data: {input}{mask}\n{rest}"

    def stages(self, count, depth):
        return [self.part(self.width(), depth) for _ in range(count)]

    def width(self):
        return self.random.choice([4, 8, 12])

    def name(self):
        self.names += 1
        return f"n{self.names}"

    def part(self, width, depth):
        kinds = [self.series, self.sum, self.repeat, self.module, self.attention, self.joined]
        kinds += [self.let, self.shared, self.recurrent, self.sliced] + [self.experts] * self.routed
        text = self.random.choice([self.atom, *kinds] if depth else [self.atom])(width, depth - 1)
        return f"({self.name()}: ({text}))" if self.random.random() < 0.4 else f"({text})"

    def modifiers(self):
        return self.random.choice(self.modifier_choices)

    def atom(self, width, _):
        start = self.random.choice(
            [
                *["Linear({}"] * 3,
                "Linear({}, bias = true",
                "Linear({}, heads = 2",
                "Conv1d({}, 3, 1, 1",
                "Conv1d({}, 2, causal = true",
            ]
        )
        after = self.random.choice(SMOOTH if self.smooth else SMOOTH + KINKED)
        return f"{start.format(width)}{self.modifiers()}) >> {after}"

    def series(self, width, depth):
        return f"{self.part(self.width(), depth)} >> {self.part(width, depth)}"

    def sum(self, width, depth):
        a, b, c = (self.part(width, depth) for _ in range(3))
        return self.random.choice([f"{a} / 2 - {b} * 0.5", f"-{a} / 3 + ({b} - {c}) / 3"])

    def joined(self, width, depth):
        if self.random.random() < 0.5:
            return f"{self.part(width, depth)} * {self.part(width, depth)}"
        return f"({self.part(width, depth)}, {self.part(4, depth)}) >> Concat >> Linear({width})"

    def repeat(self, width, depth):
        count, body = self.random.randint(1, 3), self.part(width, depth)
        if self.random.random() < 0.5:
            return f"Repeat({count}, {body}{self.modifiers()})"
        return f"Linear({width}) >> Repeat({count}, Residual(1 / 4, {body}){self.modifiers()})"

    def module(self, width, depth):
        name, body, argument = self.name(), self.part(width, depth), self.part(self.width(), 0)
        self.declarations.append(f"module M{name}(f) = f >> {body}")
        call = f"M{name}({argument}{self.modifiers()})"
        return self.random.choice([call, f"{call} >> {call}"])

    def let(self, width, depth):
        skip, label = self.name(), self.name()
        inner = f"{label}: ({self.part(width, depth)} >> Linear({width}) / 2 + {skip} / 2)"
        return (
            f"Linear({width}) >> let {skip} = {self.random.choice(['Identity', 'Gain'])} in {inner}"
        )

    def shared(self, width, depth):
        name = self.name()
        self.declarations.append(f"shared {name} = {self.part(width, depth)}")
        return f"Linear({width}) >> Repeat(2, Residual(1 / 2, {name})) >> {name}"

    def recurrent(self, width, depth):
        if not self.smooth and self.random.random() < 0.3:
            return f"GRU({width}{self.modifiers()})"
        return f"({self.part(width, depth)}, Linear({width})) >> Scan"

    def sliced(self, width, _):
        bond = self.random.choice(["Chunk(1, 2)", f"Slice(1, {width + 1})", "Split(2) >> Multiply"])
        return f"Linear({2 * width}, heads = {self.random.choice([1, 2])}) >> {bond}"

    def experts(self, width, _):
        expert = f"Linear(4, bias = true) >> GELU >> Linear({width})"
        return f"{self.name()}: Experts(3, {self.random.randint(1, 2)}, {expert}{self.modifiers()})"

    def attention(self, width, depth):
        heads = self.random.choice([1, 2])
        q = f"{self.part(width, 0)} >> Heads(2)"
        k, v = (f"Linear({width // 2 * heads}, heads = {heads}) >> Heads({heads})" for _ in "kv")
        options = self.random.choice(
            ["", "true", "true, 2.5", "window = 2", "mask = keep" if self.time else "true, 1, 2"]
        )
        return f"({q}, {k}, {v}) >> Attend({options}) / 3 >> MergeHeads"


def accepted(source):
    try:
        return check(source)
    except SpecError:
        return None


def random_spec(seed, depth=3, **options):
    """The source and the report of the first accepted spec that this seed leads to."""
    writer = Writer(seed, **options)
    while not (report := accepted(source := writer.spec(depth))):
        pass
    return source, report
