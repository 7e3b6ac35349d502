"""A finished run's result, as text."""

from collections.abc import Mapping
from typing import Any


def run_text(result: Mapping[str, Any]) -> str:
    figures = [f"held-out {result['loss_name']}: {result['loss']:.4g}"]
    if result["loss_before"] is not None:
        figures[0] += f", from {result['loss_before']:.4g}"
    if result["accuracy"] is not None:
        figures.append(f"accuracy: {result['accuracy']:.1%}")
    if result["rms_error"] is not None:
        figures.append(f"RMS error in the target's units: {result['rms_error']:.4g}")
    if result["skipped_steps"]:
        figures.append(
            f"steps skipped for a gradient that was not finite: {result['skipped_steps']}"
        )
    sample = f"{printable(result['sample'])}\n\n" if result["sample"] else ""
    return sample + "\n".join(figures)


def printable(text: str) -> str:
    """A model may write control characters, which could drive the terminal."""
    return "".join(each if each.isprintable() or each in "\n\t" else " " for each in text)
