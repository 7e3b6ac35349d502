"""Mutates specs. Each must be diagnosed, or else give a package that runs.

python tests/fuzzing.py MINUTES [FIRST_SEED]
"""

import itertools
import json
import random
import re
import sys
import time
from xml.etree import ElementTree

import torch

from modspec import SpecError, ir
from modspec.drawing.svg import draw
from modspec.driver import check_source, format_source
from modspec.loading import import_package
from modspec.primitives import PRIMITIVES
from modspec.reports.explanation import Explanation
from modspec.reports.formats import to_json
from modspec.syntax.colouring import KEYWORDS
from modspec.verification.execution import new_model, random_inputs
from oracles import interpret_model
from random_specs import SMOOTH, random_spec
from support import EXAMPLES, SPECS

WORD = re.compile(r'"[^"]*"|\d+\.\d+|\w+|>>|\*\*|//|[=!<>]=|\S')
ODD = [
    "0", "-1", "1e18", "1e-30", "0.5", "9 ** 9", "(2, 3)", "'", '"', "\0", "é", "?", "x", "self",
    "class", "cache", "mass = 0", "bound = 0.5", "sensitivity = 0", "init = 0",
    "Identity", "Repeat",
]  # fmt: skip
FORMS = [
    "({a} >> {b})", "(({a} - {b}) / 2)", "({a} * {b})", "({label}: {a})", "({n} * {a})",
    "(let v = {a} in {b} / 2 + v / 2)", "Repeat(2, {a}, {modifier})", "Repeat({n}, {a})",
    "(({a}, {b}) >> Repeat(2, {label}: (Multiply >> (Identity, Gain))) >> Multiply)",
    "(({a}, {b}, Identity) >> Attend(true))", "Residual({n}, {a}, {modifier})",
]  # fmt: skip
FILES = {
    path.name: path.read_text() for folder in (EXAMPLES, SPECS) for path in folder.glob("*.mod")
}
VOCABULARY = [*PRIMITIVES, *KEYWORDS, *ODD, *"()[],:=+-*/", ">>", "**", "//", "<", "=="]


def mutant(seed):
    generator = random.Random(seed)
    source = generator.choice(sorted(FILES.values()))
    if generator.random() < 0.6:
        source = random_spec(seed, depth=generator.randint(0, 2))[0]
    words = WORD.findall(re.sub("#.*", "", source))
    for _ in range(generator.randint(1, 3)):
        at, word = generator.randrange(len(words)), generator.choice(words + VOCABULARY)
        match generator.randrange(8):
            case 0:
                words[at : at + generator.randint(0, 3)] = [word] * generator.randint(0, 1)
            case 1:
                start = generator.randrange(len(words))
                words[at:at] = words[start : start + generator.randint(1, 12)]
            case 2:
                stages = [n for n, each in enumerate(words) if each == ">>"] or [at]
                words.insert(generator.choice(stages), f">> {word}")
            case 3:  # Renaming everywhere keeps the spec whole.
                words = [word if each == words[at] else each for each in words]
            case 4:
                alike = [w for w in words + VOCABULARY if w.istitle() == words[at].istitle()]
                words[at] = generator.choice(
                    [w for w in alike if w[0].isdigit() == words[at][0].isdigit()] or alike
                )
            case _:  # A whole stage, so that most get as far as the code generator.
                stages = [n for n, each in enumerate(words) if each == ">>"] or [at]
                words.insert(generator.choice(stages), f">> {stage(generator, words)}")
    return " ".join(words)


def stage(generator, words, depth=2):
    if not depth:
        names = [word for word in words if word[0].isalpha() and word not in KEYWORDS]
        return generator.choice(
            [generator.choice(names), *SMOOTH, "Linear(4)", "v"][
                : generator.choice([1, 99, 99, 99])
            ]
        )
    a, b = (stage(generator, words, generator.randrange(depth)) for _ in range(2))
    number = generator.choice(["0", "1", "2", "1e-9", "1e9"])
    modifier = f"{generator.choice(['mass', 'bound', 'sensitivity'])} = {number}"
    label = generator.choice(["x", "y", "v", "layers", "linear", "weight", "cache", "total"])
    return generator.choice(FORMS).format(a=a, b=b, n=number, modifier=modifier, label=label)


def read(name):
    if name not in FILES:
        raise FileNotFoundError(2, "no such file")
    return FILES[name]


def survives(source):
    """Return how far the spec got. Raises if anything goes wrong on the way."""
    try:
        report = check_source(source, {}, read=read)
    except SpecError as rejection:
        str(rejection)  # Showing it must not fail either.
        return "rejected"
    tidy = format_source(source, "spec")
    assert format_source(tidy, "spec") == tidy
    nodes = list(report.model.body.walk())
    axes = [a for node in nodes for tensor in (*node.input, *node.output) for a in tensor.axes]
    if report.model.body.unrolled_parts > 3000:
        return "large"
    explanation = Explanation(report, 8)
    assert report.model.name in explanation.text(every_bound=True)
    assert json.loads(to_json(explanation.json()))["verdict"] == report.verdict
    assert ElementTree.fromstring(draw(report.model)).tag.endswith("svg")
    paths = {getattr(n.primitive, "path", "torch.sin") for n in nodes if isinstance(n, ir.Apply)}
    package = import_package(report) if paths <= {"torch.sin"} else None
    # A dynamic axis carries in its name what padding and upsampling add to it.
    longest = max(map(int, re.findall(r"\d+", str(axes))), default=0)
    if not package or report.model.weight_count > 200_000 or longest > 1000:
        return "large"

    model = new_model(report, package).double().eval()
    optimizer = getattr(package, f"{report.model.name}Optimizer")(model)
    inputs = [x.double() if x.is_floating_point() else x for x in random_inputs(report, 2).values()]
    outputs = model(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    expected = interpret_model(report.model, inputs, model.state_dict())
    if all(each.isfinite().all() and each.abs().max() < 1e6 for each in expected):
        torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=1e-4)
        sum(each.sum() for each in outputs).backward()
        optimizer.step()
    return "ran"


if __name__ == "__main__":
    torch.set_num_threads(1)
    deadline, first = 60 * float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    counts = dict.fromkeys(["rejected", "large", "ran", "FAILED"], 0)
    for seed in itertools.takewhile(
        lambda _: time.process_time() < deadline, itertools.count(first)
    ):
        try:
            counts[survives(mutant(seed))] += 1
        except Exception as failure:  # noqa: BLE001
            counts["FAILED"] += 1
            print(f"seed {seed}: {failure!r:.300}", flush=True)
    print(counts)
    sys.exit(bool(counts["FAILED"]))
