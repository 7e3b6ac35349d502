"""Finds out whether a model can run token by token, with a cache."""

from dataclasses import dataclass

from modspec import ir


@dataclass(frozen=True)
class Stream:
    """A dynamic axis along which no output depends on a later position."""

    axis: str

    def runs_through(self, node: ir.Node) -> bool:
        return any(
            self.axis in tensor.axes
            for each in node.walk()
            for tensor in (*each.input, *each.output)
        )

    def is_cached(self, node: ir.Node) -> bool:
        return isinstance(node, ir.Apply) and self._treatment(node) == "cached"

    def needs_cache(self, node: ir.Node) -> bool:
        """Whether it keeps a past, or holds weights whose output is the same at every call."""
        return self.is_cached(node) or (
            self.runs_through(node)
            and any(
                self.needs_cache(part) or (part.weight_count and not self.runs_through(part))
                for part in node.parts
            )
        )

    def holds_in(self, model: ir.Model) -> bool:
        applied = [node for node in model.body.walk() if isinstance(node, ir.Apply)]
        # All uses of a shared part run the same code, which either takes a cache or does not.
        shared = {
            (node.name, self.needs_cache(node.body))
            for node in model.body.walk()
            if isinstance(node, ir.Shared)
        }
        return (
            any(node.primitive.reads_the_past and self.is_cached(node) for node in applied)
            and all(self._treatment(node) != "acausal" for node in applied)
            and all(tensor.axes.count(self.axis) <= 1 for _, tensor in model.inputs)
            and not any(tensor.is_packed and self.axis in tensor.axes for _, tensor in model.inputs)
            and len(shared) == len(model.shared)
        )

    def _treatment(self, node: ir.Apply) -> str:
        if all(self.axis not in tensor.axes for tensor in node.input):
            return "local"
        return node.primitive.decoding(node.input, self.axis)


def stream_of(model: ir.Model) -> Stream | None:
    """If several axes qualify, the last input's."""
    axes = (axis for _, tensor in reversed(model.inputs) for axis in tensor.axes)
    streams = (Stream(axis) for axis in axes if isinstance(axis, str))
    return next((stream for stream in streams if stream.holds_in(model)), None)
