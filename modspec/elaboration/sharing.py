"""Parts whose weights are the same at every mention."""

from modspec import ir
from modspec.diagnostics import Note, Span, error
from modspec.elaboration import parts
from modspec.elaboration.labels import name_shared_weights
from modspec.elaboration.parts import Builder, Part
from modspec.primitives.atoms import Embed
from modspec.shapes import Shape, TensorType, describe

UNEMBED_USAGE = "declare `shared table = Embed(count, width)`, and write `Unembed(table)`"


def shared(name: str, body: Part, span: Span) -> Part:
    def make(input: Shape, feed: Builder) -> ir.Node:
        node = name_shared_weights(feed(body, input))
        if not node.weight_count:
            message = f"`{name}` has no weights of its own to share"
            raise error("sharing", message, body.span, "declare it with `module`")
        use = ir.Shared(span=span, input=input, output=node.output, parts=(node,), name=name)
        first = feed.first_uses.setdefault(name, use)
        if _layout(first) != _layout(use):
            raise error(
                "sharing",
                f"`{name}` cannot take both {describe(first.input)} and {describe(input)}",
                span,
                "feed every use of a shared part the same channels",
                Note(first.span, "its first use"),
            )
        return use

    return Part(span, make)


def _layout(use: ir.Shared) -> list[object]:
    """All that a part's weights and code depend on. The lengths of other axes may differ."""

    def outline(x: TensorType) -> object:
        channels = x.channels if x.kind in ("float", "image") else None
        return x.kind, x.has_heads, channels, len(x.axes)

    applied = [node for node in use.walk() if isinstance(node, ir.Apply)]
    if len(applied) == 1 and applied[0].primitive.name in ("Linear", "Embed"):
        return [applied[0].weights]
    return [(node.weights, *map(outline, node.input)) for node in applied]


def tied_head(table: Part, span: Span) -> Part:
    def make(input: Shape, feed: Builder) -> ir.Node:
        def turned(node: ir.Node, is_shared: bool) -> ir.Node:
            """The table's own node, and its masses and bounds, around the head."""
            if isinstance(node, ir.Call | ir.Shared | ir.WithMass | ir.WithBound):
                head = turned(node.body, is_shared or isinstance(node, ir.Shared))
                return node.with_parts([head], input=input, output=head.output, span=span)
            embed = node.primitive if isinstance(node, ir.Apply) else None
            if not is_shared or not isinstance(embed, Embed) or embed.bias:
                message = "`Unembed` needs a shared `Embed` without a bias"
                raise error("sharing", message, table.span, UNEMBED_USAGE)
            return feed(parts.primitive(embed.as_head(), span), input)

        return turned(feed(table, (TensorType(kind="index", axes=()),)), is_shared=False)

    return Part(span, make)
