"""Watches torch's operations as a module runs, and builds the graph from them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, cast

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from modspec.interop.adoption.graph import Node, outputs_among
from modspec.interop.adoption.isolation import Snapshot
from modspec.interop.adoption.operations import Operand, Operation, unknown
from modspec.interop.adoption.rules import rule_for
from modspec.interop.adoption.values import Activation, Graph, Piece, Value, Weights
from modspec.interop.calls import tensors_in

# Each device and dtype computes these in a way of its own, so they are taken whole.
_RECURRENT = {
    name + end for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for end in ("", "_cell")
}
_SHAPE_ONLY = ("_like", "new_", "zero")


class Recording:
    def __init__(self, module: nn.Module, snapshot: Snapshot) -> None:
        self.graph = Graph()
        self.unknown: dict[str, int] = {}
        """For each kind of operation that was opaque, the newest node when it first ran."""
        self.is_paused = False
        self.snapshot = snapshot
        self._values = cast(dict[Tensor, Value], WeakIdKeyDictionary())
        keys = {parameter: key for key, parameter in module.named_parameters()}
        self._places = [
            (layer, name, keys[parameter])
            for layer in module.modules()
            for name, parameter in layer.named_parameters(recurse=False)
        ]
        for parameter, key in keys.items():
            self._values[parameter] = Weights((Piece(key, parameter),))

    def add_inputs(self, inputs: Any) -> None:
        for tensor in filter(_is_real, tensors_in(inputs)):
            self._values[tensor] = Activation(self.graph.input())

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _Functions(self), _Operators(self):
            yield

    def outputs(self, result: Any) -> list[Node]:
        """The nodes that the scales are planned for.

        If a module returns only its loss, or an object of its own, they are the last that it made.
        """
        made = self.graph.nodes[::-1]
        values = (self._value_of(tensor) for tensor in tensors_in(result) if tensor.dim())
        returned = [self.graph.node_of(x) for x in values if isinstance(x, Activation)]
        returned.sort(key=lambda node: -_last_weight(node))
        return outputs_among([*returned, *made])

    def record(self, name: str, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        results = list(tensors_in(result))
        if not any(map(_is_real, results)):
            return
        operands: list[Operand] = []

        def described(x: Any) -> Any:
            if isinstance(x, tuple | list):
                return [described(each) for each in x]
            if not isinstance(x, Tensor):
                return x
            if (operand := Operand(x, self._value_of(x))).value:
                operands.append(operand)
            return operand

        args = described(args)
        kwargs = {key: described(x) for key, x in kwargs.items() if key != "out"}
        op = Operation(
            name.removesuffix("_"), function, args, kwargs, operands, results, self.graph
        )
        values = self._interpreted(op)
        for tensor, value in zip(results, values, strict=False):
            if _is_real(tensor):
                self._values[tensor] = value
        if name.endswith("_") and (base := results[0]._base) is not None:
            self._written_through_view(base, Operand(results[0], values[0]))

    def _interpreted(self, op: Operation) -> list[Value]:
        found: Value | Sequence[Value]
        if not op.operands or any(word in op.name for word in _SHAPE_ONLY):
            found = None
        elif not any(x.has_weights for x in op.operands):
            found = op.operands[0].value  # Still data.
        else:
            newest = self.graph.nodes[-1].serial if self.graph.nodes else 0
            try:
                found = rule_for(op)(op)
            except Exception:  # noqa: BLE001  torch has overloads and layouts that no rule expects.
                found = unknown(op)
            if not op.is_understood:
                self.unknown.setdefault(op.name, newest)
        return list(found) if isinstance(found, Sequence) else [found] * len(op.results)

    def _written_through_view(self, base: Tensor, view: Operand) -> None:
        parts = [view] if view.value else []
        if view.tensor.numel() < base.numel() and (before := self._values.get(base)):
            parts.append(Operand(base, before))
        if parts:
            op = Operation("stack", None, [], {}, parts, [base], self.graph)
            self._values[base] = self._interpreted(op)[0]

    def _value_of(self, tensor: Tensor) -> Value:
        value: Value = self._values.get(tensor)
        if value is None and isinstance(tensor, nn.Parameter):
            # FSDP2 puts gathered copies in place of the sharded parameters.
            for layer, name, key in self._places:
                if (current := layer._parameters.get(name)) is not None:
                    self._values.setdefault(current, Weights((Piece(key, current),)))
            return self._values.get(tensor)
        if value is None and (base := tensor._base) is not None and base is not tensor:
            value = self._values.get(base)  # It may have been filled since the view was taken.
            value = value.moved() if isinstance(value, Activation) else value
        if value is None and tensor.requires_grad and tensor.grad_fn:
            value = self._values[tensor] = self._from_autograd(tensor)
        return value

    def _from_autograd(self, tensor: Tensor) -> Value:
        """For what a Triton or C++ kernel wrote unseen, inside an `autograd.Function`."""
        known = {x.grad_fn: Operand(x, value) for x, value in self._values.items() if value}
        operands, seen = [], set()
        pending: list[Any] = [tensor.grad_fn]
        for function in pending:
            if function is None or function in seen:
                continue
            seen.add(function)
            if (leaf := getattr(function, "variable", None)) is not None:
                operands.append(Operand(leaf, self._value_of(leaf)))
            elif function in known:
                operands.append(known[function])
            else:
                pending += (earlier for earlier, _ in function.next_functions)
        name = type(tensor.grad_fn).__name__.removesuffix("Backward")
        operands = [x for x in operands if x.value]
        return self._interpreted(Operation(name, None, [], {}, operands, [tensor], self.graph))[0]


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recording: Recording) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recording = recording

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__.partition(".")[0], kwargs or {}
        self._recording.snapshot.before_operation(function, args, kwargs)
        result = function(*args, **kwargs)
        if not self._recording.is_paused:
            self._recording.record(name, function, args, kwargs, result)
        return result


class _Functions(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, name = self._recording, getattr(function, "__name__", "")
        if name not in _RECURRENT or kwargs:
            return function(*args, **(kwargs or {}))
        recording.is_paused = True
        try:
            result = function(*args)
            recording.record(name, function, args, {}, result)
        finally:
            recording.is_paused = False
        return result


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _last_weight(node: Node) -> int:
    while not node.uses and node.inputs:
        node = max(node.inputs, key=lambda x: (x.has_weights, x.serial))
    return node.serial
