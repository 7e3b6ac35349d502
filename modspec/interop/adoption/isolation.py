"""Runs a module so that nothing of it, its inputs or the random generators is left changed."""

import contextlib
import copy
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modspec.interop.calls import Call, tensors_in


class Snapshot:
    """A module's state. A tensor is copied only if an operation is about to write to it."""

    def __init__(self, module: nn.Module) -> None:
        self._undo: list[Callable[[], object]] = []
        self._unwritten: dict[int, list[Tensor]] = {}
        self.devices: set[torch.device] = set()
        for layer in module.modules():
            self._keep_contents(vars(layer))
            for name, held in vars(layer).items():
                # FSDP2 swaps parameters during a forward pass, and puts them back by itself.
                if isinstance(held, dict | list) and name != "_parameters":
                    self._keep_contents(held)
            # A scripted module keeps these out of its `vars`.
            self._undo.append(functools.partial(setattr, layer, "training", layer.training))
            stored = *layer.parameters(recurse=False), *layer.buffers(recurse=False)
            for tensor in dict.fromkeys([*stored, *tensors_in([*vars(layer).values()])]):
                self._keep(tensor)

    def before_operation(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            state = generator.get_state()
            self._undo.append(lambda: generator.set_state(state))
        schema = getattr(function, "_schema", None)
        # Batch normalisation does not declare that it writes its running statistics.
        if schema and (schema.is_mutable or "batch_norm" in schema.name):
            for number, argument in enumerate(schema.arguments):
                is_written = argument.alias_info and argument.alias_info.is_write
                if is_written or argument.name.startswith("running"):
                    given = args[number] if number < len(args) else kwargs.get(argument.name)
                    for tensor in tensors_in(given):
                        self._copy_before_write(tensor)

    def copy_all(self) -> None:
        """For a run whose writes will not be seen."""
        for tensors in list(self._unwritten.values()):
            self._copy_before_write(tensors[0])

    @torch.no_grad()
    def restore(self) -> None:
        for undo in reversed(self._undo):
            undo()

    def _keep_contents(self, container: Any) -> None:
        before = _items(container)

        def undo() -> None:
            if [(key, id(x)) for key, x in _items(container)] == [
                (key, id(x)) for key, x in before
            ]:
                return  # Some containers refuse to be written to.
            container.clear()
            if isinstance(container, dict):
                container.update(before)
            else:
                container.extend(x for _, x in before)

        self._undo.append(undo)

    def _keep(self, tensor: Tensor) -> None:
        self.devices.add(tensor.device)
        if not _is_plain(tensor):
            return
        data = tensor.data
        self._unwritten.setdefault(_address(data), []).append(data)

        def undo() -> None:
            if not tensor.is_set_to(data):  # It has been resized, or given other memory.
                tensor.data = data

        self._undo.append(undo)

    def _copy_before_write(self, tensor: Tensor) -> None:
        for data in self._unwritten.pop(_address(tensor), ()) if _is_plain(tensor) else ():
            self._undo.append(functools.partial(data.copy_, data.clone()))


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _is_plain(tensor: Tensor) -> bool:
    """Whether it has memory of its own, unlike a sharded, sparse or meta tensor."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return type(tensor) in (Tensor, nn.Parameter) and is_dense and not tensor.is_quantized


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@contextlib.contextmanager
def isolated(module: nn.Module) -> Iterator[Snapshot]:
    snapshot, states = Snapshot(module), (random.getstate(), np.random.get_state())
    kind = next((d.type for d in snapshot.devices if d.type not in ("cpu", "meta")), "cuda")
    indices = [device.index or 0 for device in snapshot.devices if device.type == kind]
    try:
        with torch.random.fork_rng(indices, device_type=kind):
            yield snapshot
    finally:
        snapshot.restore()
        random.setstate(states[0])
        np.random.set_state(states[1])


def copied(call: Call) -> Call:
    """A module may write to its inputs, as it does to a cache."""
    with _DetachedCopies():
        return Call(tuple(map(_copy, call.args)), {k: _copy(x) for k, x in call.kwargs.items()})


def _copy(argument: Any) -> Any:
    try:
        return copy.deepcopy(argument)
    except TypeError:  # It holds something that cannot be copied, such as a lock.
        return argument


class _DetachedCopies(TorchFunctionMode):
    """torch refuses to `deepcopy` a tensor that has a history."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__:
            return (
                args[0].detach().clone().requires_grad_(args[0].requires_grad and args[0].is_leaf)
            )
        return function(*args, **(kwargs or {}))
