"""Writes a model's figure as SVG. The XML library escapes all text."""

from xml.etree.ElementTree import Comment, Element, SubElement, indent, tostring

from modspec import ir
from modspec.drawing.circuit import circuit
from modspec.drawing.figures import Box, Text, Wire

SIGNATURE = "Drawn by modspec"

_MARGIN = 12
_INK, _FAINT = "#1f2933", "#52606d"
_STYLES = {
    "atom": {"fill": "#cfe3ff", "stroke": "#2f6fc4"},
    "bond": {"fill": "#ffffff", "stroke": "#7b8794"},
    "value": {"fill": "#fff1c2", "stroke": "#b58900"},
    "part": {"fill": "#52606d", "fill-opacity": "0.06", "stroke": "#cbd2d9"},
    "repeat": {"fill": "none", "stroke": "#2f6fc4", "stroke-dasharray": "5 3"},
    "title": {"fill": _INK, "text-anchor": "middle"},
    "detail": {"fill": _FAINT, "text-anchor": "middle", "font-size": "10"},
    "caption": {"fill": _INK, "font-weight": "bold"},
}


def draw(model: ir.Model) -> str:
    figure = circuit(model)
    size = _numbers(width=figure.width + 2 * _MARGIN, height=figure.height + 2 * _MARGIN)
    svg = Element(
        "svg", size, xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {' '.join(size.values())}"
    )
    svg.attrib |= {"font-family": "DejaVu Sans Mono, Menlo, Consolas, monospace", "font-size": "11"}
    svg.append(Comment(f" {SIGNATURE}. Percentages are shares of the model's mass. "))
    SubElement(svg, "rect", size, fill="white")
    wires = []
    for mark in figure.placed(figure.width / 2 + _MARGIN, _MARGIN):
        match mark:
            case Box(x, y, width, height, style):
                outline = _numbers(x=x, y=y, width=width, height=height, rx=4)
                SubElement(svg, "rect", outline | _STYLES[style])
            case Text(x, y, text, style):
                SubElement(svg, "text", _numbers(x=x, y=y) | _STYLES[style]).text = text
            case Wire(x, y, right, down):
                wires.append(f"M{x:.1f} {y:.1f}l{right:.1f} {down:.1f}")
    SubElement(svg, "path", d="".join(wires), stroke=_FAINT, fill="none")
    indent(svg, " ")
    return tostring(svg, encoding="unicode") + "\n"


def _numbers(**values: float) -> dict[str, str]:
    return {name: f"{value:.1f}" for name, value in values.items()}
