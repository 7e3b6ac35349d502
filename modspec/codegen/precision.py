"""Finds where a residual stream must be brought back to float32 under autocast.

A product gives half precision there. A deep stream that stayed in it would round away each
branch's small part, and the error would grow with depth.
"""

from modspec import ir


class Widened(ir.Wrapper):
    """Its part's output, in full precision."""


def with_wide_streams(body: ir.Node) -> ir.Node:
    return _visit(body, False, {})[0]


def _visit(node: ir.Node, is_wide: bool, values: dict[str, bool]) -> tuple[ir.Node, bool]:
    """Given whether its input is surely in full precision, also say whether its output is."""
    match node:
        case ir.Read():
            return node, values.get(node.name, False)
        case ir.Apply():
            is_lookup = node.input[0].kind == "index"
            return node, is_lookup or (is_wide and not node.primitive.multiply_adds(node.input, 1))
        case ir.Shared():  # All its uses run the same code.
            body, is_wide = _visit(node.body, False, values)
            return node.with_parts([body]), is_wide
        case ir.Let(parts=(value, body)):
            value, values[node.name] = _visit(value, is_wide, values)
            body, is_wide = _visit(body, is_wide, values)
            return node.with_parts([value, body]), is_wide
        case ir.Parallel() | ir.Sum():
            visited = [_visit(part, is_wide, values) for part in node.parts]
            parts, wide = [part for part, _ in visited], [each for _, each in visited]
            if isinstance(node, ir.Parallel):
                return node.with_parts(parts), all(wide)
            if not any(wide) and (skip := _skip(node)) is not None:
                parts[skip], wide = _widened(parts[skip]), [True]
            return node.with_parts(parts), any(wide)
        case ir.Repeat(parts=(body,)) if _holds_a_stream(node):
            # Once before the loop is enough, unless the body ends with a product.
            inner, stays_wide = _visit(body, True, values)
            if stays_wide:
                loop = node.with_parts([inner])
                entry = ir.Series(span=node.span, input=node.input, output=node.input)
                stages = (_widened(entry), loop)
                both = ir.Series(span=node.span, input=node.input, output=node.output, parts=stages)
                return loop if is_wide else both, True
    stages_so_far = []
    for copies, part in node.counted_parts():
        stage, is_wide = _visit(part, is_wide and copies == 1, values)
        stages_so_far.append(stage)
    return node.with_parts(stages_so_far), is_wide


def _has_weights(node: ir.Node) -> bool:
    return bool(node.weight_count) or any(isinstance(need, ir.Shared) for need in node.needs)


def _skip(node: ir.Node) -> int | None:
    """Which term of a residual sum carries the stream."""
    if not isinstance(node, ir.Sum) or not _has_weights(node):
        return None
    return next((i for i, term in enumerate(node.parts) if not _has_weights(term)), None)


def _holds_a_stream(node: ir.Repeat) -> bool:
    is_float = all(tensor.kind in ("float", "image") for tensor in node.input)
    return is_float and any(_skip(each) is not None for each in node.walk())


def _widened(node: ir.Node) -> ir.Node:
    if isinstance(node, ir.Scaled):
        return node.with_parts([_widened(node.body)])
    return Widened(span=node.span, input=node.input, output=node.output, parts=(node,))
