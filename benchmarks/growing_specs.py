"""Seeded random specs with a `width` and a `depth`. About half have something that drifts."""

import random

ACTIVATIONS = ["ReLU", "GELU", "SiLU", "Tanh", "Abs", "2 ** 0.5 * ReLU"]
NORMS = ["RMSNorm", "LayerNorm", "RMSNorm >> Gain"]
HAZARDS = [
    "Softmax", "width * Identity", "Identity / width", "Identity / width ** 0.5",
    "depth * Identity", "Identity / depth", "Linear(8) >> Linear(width)", "Sigmoid",
    "Linear(width, init = 0)", "Linear(width, mass = depth ** 2)", "Linear(width, mass = 0)",
    "Linear(width, mass = 1 / width)",
]  # fmt: skip
FACTORS = ["", "4 * ", "width * ", "width ** 0.5 * ", "depth * ", "(1 / width) * "]


def growing_spec(seed: int) -> str:
    choose = (chooser := random.Random(seed)).choice

    def sometimes(chance: float, *options: str) -> str:
        return choose(options) if chooser.random() < chance else ""

    def linear(out: str = "width") -> str:
        return f"Linear({out}{sometimes(0.15, ', bias = true')})"

    activation, norm = choose(ACTIVATIONS), choose(NORMS)
    has_tokens = chooser.random() < 0.4
    qkv = ", ".join(["Linear(width) >> Heads(width // 16)"] * 3)
    branch = choose(
        [
            f"{linear()} >> {activation}",
            f"{linear()} >> {activation} >> {linear()}",
            f"{linear('2 * width')} >> {activation} >> {linear()}",
            f"({linear()} >> SiLU) * {linear()} >> {linear()}",
            *[f"({qkv}) >> Attend(true, {choose([1, 4])}) >> MergeHeads >> {linear()}"]
            * (2 * has_tokens),
        ]
    )
    fed = choose(["Branch", f"({norm} >> Branch)"])
    block = choose(
        [
            "Branch",
            f"Branch >> {norm}",
            f"Identity + {fed}",
            f"Identity + ({norm} >> Branch)",
            f"Identity + Branch >> {norm}",
            f"Identity + {fed} / depth ** {choose([0.5, 1])}",
            f"Residual(1 / depth, {fed})",
            f"Residual({choose(['1 / 2', '1 / 8', '1 / depth ** 0.5'])}, {fed})",
            f"(Identity + {fed}) / 2 ** 0.5",
        ]
    )
    stack = choose(["Repeat(depth, Block)", "Repeat(depth, Block, mass = 4)"])
    stem = "table" if has_tokens else linear()
    is_tied = has_tokens and chooser.random() < 0.4
    head = "width * Unembed(table)" if is_tied else sometimes(0.2, *FACTORS) + linear("10")
    stages = [stem, sometimes(0.2, *HAZARDS), stack, sometimes(0.6, norm), sometimes(0.2, *HAZARDS)]
    return "\n".join(
        [
            "param width = 32",
            "param depth = 4",
            f"input x: {'index[?time]' if has_tokens else 'float[16]'}",
            *["shared table = Embed(20, width)"] * has_tokens,
            f"module Branch = {branch}",
            f"module Block = {block}",
            f"module Body = {' >> '.join(filter(None, [*stages, head]))}",
            f"model Net = Body{sometimes(0.15, '(bound = 1)')}",
        ]
    )
