"""Exports a module, and sorts the graph into activations, weights and constants."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

from modspec.diagnostics import UsageError
from modspec.interop.calls import Call
from modspec.interop.torch_modules.exporting import exported
from modspec.interop.torch_modules.inputs import BATCH, Input, batched_positions, on_cpu, resized
from modspec.interop.torch_modules.operations import (
    CASTS,
    MOVEMENTS,
    Unmatched,
    called,
    name_of,
    operands_of,
    shape_of,
)
from modspec.shapes import TensorType

_RANDOM = frozenset({"bernoulli", "rand", "rand_like", "randn", "randn_like", "normal", "uniform"})


class Stored(NamedTuple):
    """Some entries of a parameter or a buffer, or else a constant."""

    name: str | None
    whole: Tensor
    entries: Tensor | None = None
    """Their numbers in `whole`. None stands for all, as they are."""

    @property
    def numbers(self) -> Tensor:
        if self.entries is None:
            return torch.arange(self.whole.numel()).view(self.whole.shape)
        return self.entries

    @property
    def shape(self) -> torch.Size:
        return (self.whole if self.entries is None else self.entries).shape

    @property
    def tensor(self) -> Tensor:
        return self.taken_from(self.whole)

    @property
    def learns(self) -> bool:
        return self.whole.requires_grad

    def taken_from(self, whole: Tensor) -> Tensor:
        return whole.detach() if self.entries is None else whole.detach().take(self.entries)

    def at(self, entries: Tensor) -> "Stored":
        is_all = entries.shape == self.whole.shape and is_in_order(entries)
        return self._replace(entries=None if is_all else entries)


def is_in_order(index: Tensor) -> bool:
    return index.flatten().equal(torch.arange(index.numel()))


def telling_copy(module: nn.Module) -> nn.Module:
    """A copy in float32 on the CPU, with no weight at a value that would hide a mistake."""
    if any(x.is_meta or type(x).__name__ == "DTensor" for x in module.parameters()):
        raise UsageError("a spec is checked against whole weights; call `to_spec` before sharding")
    # Passing the weights' copies in spares a second set of them on their own device.
    copies: dict[int, Any] = {
        id(p): nn.Parameter(on_cpu(p).clone(), p.requires_grad) for p in module.parameters()
    }
    twin = copy.deepcopy(module, copies).cpu().float()
    config: Any = getattr(twin, "config", None)
    if hasattr(config, "use_cache"):
        config.use_cache = False  # A `transformers` cache is an output that torch cannot export.
    with torch.no_grad():
        for weight in twin.parameters():
            if weight.min() == weight.max():
                weight.add_(
                    torch.randn_like(weight) * 0.3 / weight[:1].numel() ** 0.5
                    if weight.dim()
                    else 0.3
                )
        for name, buffer in twin.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                buffer.add_(torch.rand_like(buffer) / 2)
    return twin


class Trace:
    def __init__(self, module: nn.Module, call: Call, *, as_images: bool) -> None:
        """With `as_images`, an input of three axes that a kernel slides over is an `image`."""
        examples, self._keywords = [*call.args, *call.kwargs.values()], list(call.kwargs)
        self.module, self.batched, self._as_images = module, batched_positions(examples), as_images
        self.examples = [
            resized(on_cpu(x), [BATCH]) if number in self.batched else on_cpu(x)
            for number, x in enumerate(examples)
        ]
        program = exported(module, self.call(self.examples))
        self.nodes: list[Node] = list(program.graph.nodes)
        self.order = {node: number for number, node in enumerate(self.nodes)}
        self.inputs: dict[Node, Input] = {}
        self.activations: set[Node] = set()
        self.weights: set[Node] = set()
        self.masks: dict[Node, Input] = {}
        """For each constant that is worked out from a mask. Here every position is real."""
        self._values: dict[Node, Any] = {}
        self._stored: dict[Node, Any] = {}
        self._bind_placeholders(program)
        for node in self.nodes:
            if node.op == "get_attr":
                self._values[node] = getattr(program.graph_module, str(node.target))
            elif node.op == "call_function":
                self._sort(node)
        kinds = (spec.kind.name for spec in program.graph_signature.output_specs)
        returned = zip(self.nodes[-1].args[0], kinds, strict=True)  # type: ignore[arg-type]
        self.outputs = [x for x, kind in returned if kind == "USER_OUTPUT" and isinstance(x, Node)]

    def call(self, arguments: Sequence[Any]) -> Call:
        """With these in place of the examples."""
        if not self._keywords:
            return Call(tuple(arguments), {})
        return Call((), dict(zip(self._keywords, arguments, strict=True)))

    def _bind_placeholders(self, program: Any) -> None:
        names = {id(x): name for name, x in reversed(list(self.module.named_parameters()))}
        positions = iter(range(len(self.examples)))
        for node, spec in zip(self.nodes, program.graph_signature.input_specs, strict=False):
            if spec.kind.name == "PARAMETER":
                weight = self.module.get_parameter(spec.target)
                self._stored[node] = Stored(names[id(weight)], weight)
                self.weights.add(node)
            elif spec.kind.name == "BUFFER":
                self._values[node] = self.module.get_buffer(spec.target)
                self._stored[node] = Stored(spec.target, self._values[node])
            elif spec.kind.name != "USER_INPUT":
                self._values[node] = program.constants[spec.target]
            elif (position := next(positions, None)) is None:
                raise UsageError("each of `example_inputs` must be a tensor, a number or None")
            elif position not in self.batched:
                self._values[node] = self.examples[position]
            else:
                self._declare(node, position, self.examples[position])

    def _declare(self, node: Node, position: int, x: Tensor) -> None:
        axes, name = tuple(x.shape[1:]), node.name
        if any(map(_looks_up, _readers(node))):
            self.inputs[node] = Input(name, position, TensorType(kind="index", axes=axes))
        elif x.dim() == 2 and (x.dtype == torch.bool or _is_mask(name, x)):
            # A sequence is usually padded at its end. torch's own masks are true at padding.
            is_negated = not x[:, 0].any()
            mask = Input(name, position, TensorType(kind="mask", axes=axes), 0, is_negated)
            self.masks[node], self._values[node] = mask, torch.full_like(x, not is_negated)
            return
        else:
            declared = TensorType(kind="float", axes=axes or (1,))
            self.inputs[node] = Input(name, position, declared)
            is_slid_over = any(name_of(each).startswith(("conv", "batch_n")) for each in node.users)
            if x.dim() == 4 or (x.dim() == 3 and is_slid_over and self._as_images):
                self.inputs[node] = self.inputs[node].as_image()
        self.activations.add(node)

    def _sort(self, node: Node) -> None:
        name, operands = name_of(node), operands_of(node)
        source = self.inputs.get(operands[0]) if operands else None
        if name in ("eq", "ne") and source and source.type.kind == "index" and not operands[1:]:
            declared = source.type.model_copy(update={"kind": "mask"})
            mask = replace(source, name=f"{source.name}_kept", type=declared, padding=node.args[1])
            self.masks[node], self._values[node] = mask, torch.full(shape_of(node), name == "ne")
        elif name in _RANDOM or any(each in self.activations for each in operands):
            self.activations.add(node)
        elif any(each in self.weights for each in operands):
            is_moved = _moves(node) and not any(each in self.weights for each in operands[1:])
            (self.weights if is_moved else self.activations).add(node)
        elif masks := [self.masks[each] for each in operands if each in self.masks]:
            self.masks[node] = masks[0]

    def is_constant(self, argument: Any) -> bool:
        return not isinstance(argument, Node) or not (
            argument in self.activations or argument in self.weights
        )

    def constant(self, argument: Any) -> Any:
        """Its value. Anything else that is met on the way is read only for its shape."""
        if not isinstance(argument, Node):
            return argument
        if not self.is_constant(argument):
            return torch.zeros(shape_of(argument), dtype=argument.meta["val"].dtype)
        if argument not in self._values:
            self._values[argument] = called(argument, self.constant)
        return self._values[argument]

    def stored(self, argument: Any) -> Stored:
        """Raises `Unmatched` for an activation."""
        if isinstance(argument, Node) and argument in self.activations:
            raise Unmatched("one of its weights is computed, and not stored")
        found = self._moved(argument) if isinstance(argument, Node) else None
        return found or Stored(None, torch.as_tensor(self.constant(argument)).float())

    def _moved(self, node: Node) -> Any:
        """A `Stored`, or a list of them, if it comes from a parameter or a buffer by copying."""
        if node not in self._stored and node.op == "call_function" and _moves(node):
            source = operands_of(node)[0]
            if (found := self._moved(source)) is not None and name_of(node) in CASTS:
                self._stored[node] = found
            elif isinstance(found, list):
                self._stored[node] = found[node.args[1]]  # type: ignore[index]
            elif found is not None:
                index = called(node, lambda x: found.numbers if x is source else self.constant(x))
                is_one = isinstance(index, Tensor)
                self._stored[node] = found.at(index) if is_one else list(map(found.at, index))
        return self._stored.get(node)


def _moves(node: Node) -> bool:
    return name_of(node) in MOVEMENTS | CASTS | {"embedding"}


def _readers(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each operation that computes with it, and the copy that it is given."""
    for user in node.users:
        if name_of(user) in MOVEMENTS | CASTS and user.args[0] is node:
            yield from _readers(user)
        else:
            yield user, node


def _looks_up(reading: tuple[Node, Node]) -> bool:
    return (
        name_of(reading[0]) in ("embedding", "index")
        and not reading[1].meta["val"].is_floating_point()
    )


def _is_mask(name: str, x: Tensor) -> bool:
    is_binary = bool(((x == 0) | (x == 1)).all())
    return is_binary and ("mask" in name or not x.is_floating_point())
