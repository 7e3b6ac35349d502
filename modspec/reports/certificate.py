"""What `certify` has proved, as text."""

from typing import Any

from modspec.analysis.bounds.wide import show
from modspec.reports.formats import table


def certificate_text(found: dict[str, Any]) -> str:
    size, input, weights = map(show, found["bounds"].values())
    sections = [
        f"For every input of size 1 or less, the output's size is at most {size}, and it is\n"
        f"{input}-Lipschitz in the input. Among weights whose norms are each no larger than\n"
        f"these, it is {weights}-Lipschitz in the weights"
        + "".join(f",\nprovided that {each}" for each in found["assumptions"])
        + "."
    ]
    if used := found["examples"]:
        arrays = " and ".join(f"`{name}`" for name in used["arrays"])
        caution = (
            "" if "held_out" in arrays else ", which are not held out: it may have trained on them"
        )
        sections.append(
            f"The examples are the {used['count']:,} in {arrays} of {used['file']}{caution}."
        )
    if found["certified_accuracy"]:
        rows = [
            (a["norm"], f"{a['radius']:g}", f"{a['accuracy']:.2%}")
            for a in found["certified_accuracy"]
        ]
        sections.append(table(("norm", "radius", "certified accuracy"), rows, 1))

    def cell(change: dict[str, float]) -> str:
        return f"{change['measured']:.2g} <= {show(change['bound'], 2)}"

    roundings = found["rounding"]
    layers = [
        (key, f"{norm:.4g}", *(cell(each["weights"][key]) for each in roundings.values()))
        for key, norm in found["norms"].items()
    ]
    layers.append(("all", "", *map(cell, roundings.values())))
    heading = "Change in the output if weights are rounded: measured <= bound"
    return "\n\n".join(
        [*sections, f"{heading}\n{table(('weight', 'norm', *roundings), layers, 1)}"]
    )
