"""Styles for torch's `parallelize_module`. Importing this takes most of a second."""

import functools
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
)

from ..plan import Parallelism

_TIME = Shard(-2)


def styles(plan: Parallelism, *, sequence: bool) -> dict[str, ParallelStyle]:
    if sequence and plan.sequence_obstacle:
        raise ValueError(f"this model has no sequence parallelism: {plan.sequence_obstacle}")
    if not sequence and not plan.divisor:
        raise ValueError("this model has no pair of matrices to split; shard it with FSDP2")
    found: dict[str, ParallelStyle] = {"": _Model(plan.divisor, sequence=sequence)}
    for layer, role in plan.roles.items():
        is_entry = layer in plan.entries
        if role == "column":
            fed = _TIME if sequence and not is_entry else Replicate()
            found[layer] = _Columns(input_layouts=fed, checks_length=sequence and is_entry)
        elif role == "row":
            found[layer] = RowwiseParallel(output_layouts=_TIME if sequence else Replicate())
        elif role == "heads" or (sequence and role == "position"):
            found[layer] = _OnEachPart(is_entry=is_entry)
        elif sequence:
            found[layer] = _OnWholeSequence(is_entry=is_entry)
    return found


def _moved(x: Tensor, mesh: DeviceMesh, source: Placement, target: Placement) -> Tensor:
    placed = DTensor.from_local(x, mesh, [source], run_check=False)
    return placed.redistribute(placements=[target]).to_local()


def _time_of(x: Tensor) -> Shard:
    return Shard(x.dim() - 1 - x.is_floating_point())


def _check_length(x: Tensor, mesh: DeviceMesh) -> None:
    if (length := x.shape[_time_of(x).dim]) % mesh.size():
        raise ValueError(f"{length} positions cannot be shared evenly by {mesh.size()} ranks")


def _scattered(x: Tensor, mesh: DeviceMesh) -> Tensor:
    _check_length(x, mesh)
    return _moved(x, mesh, Replicate(), _time_of(x))


def _gathered(x: Tensor, mesh: DeviceMesh) -> Tensor:
    return _moved(x, mesh, _time_of(x), Replicate())


class _Model(ParallelStyle):
    """Checks the mesh, makes the ranks' weights equal, and joins up the outputs."""

    def __init__(self, divisor: int, *, sequence: bool) -> None:
        self._divisor, self._sequence = divisor, sequence

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if self._divisor % device_mesh.size():
            raise ValueError(
                f"{device_mesh.size()} ranks cannot share this model's heads and channels evenly; "
                f"their number must divide {self._divisor}"
            )
        if any(isinstance(parameter, DTensor) for parameter in module.parameters()):
            raise ValueError("the model is sharded already; call `fully_shard` after this plan")
        for parameter in module.parameters():
            if not parameter.is_meta:
                dist.broadcast(parameter.detach(), group=device_mesh.get_group(), group_src=0)
        if self._sequence:
            module.register_forward_hook(functools.partial(self._joined, device_mesh))
        return module

    @staticmethod
    def _joined(mesh: DeviceMesh, _: nn.Module, __: Any, outputs: Any) -> Any:
        if isinstance(outputs, Tensor):
            return _gathered(outputs, mesh)
        return tuple(_gathered(output, mesh) for output in outputs)


class _Columns(ColwiseParallel):
    def __init__(self, *, input_layouts: Placement, checks_length: bool) -> None:
        super().__init__(input_layouts=input_layouts)
        self._checks_length = checks_length

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if self._checks_length:
            module.register_forward_pre_hook(lambda _, x: _check_length(x[0], device_mesh))
        return super()._apply(module, device_mesh)


class _OnEachPart(ParallelStyle):
    """A layer that each rank runs on its own positions or heads, so that gradients are summed."""

    def __init__(self, *, is_entry: bool) -> None:
        self._is_entry = is_entry

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def stacked(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            part = _scattered(inputs[0], device_mesh) if self._is_entry else inputs[0]
            return DTensor.from_local(part[None], device_mesh, [Shard(0)], run_check=False)

        def own(_: nn.Module, __: Any, output: DTensor) -> Tensor:
            return output.redistribute(placements=[Shard(0)]).to_local()[0]

        for name, weight in list(module.named_parameters()):
            replicated = distribute_tensor(weight.detach(), device_mesh, [Replicate()])
            module.register_parameter(name, nn.Parameter(replicated, weight.requires_grad))
        module.register_forward_pre_hook(stacked)
        module.register_forward_hook(own)
        vars(module)["sees_one_part"] = True
        return module


class _OnWholeSequence(ParallelStyle):
    """A layer that mixes or counts positions, which every rank runs on all of them."""

    def __init__(self, *, is_entry: bool) -> None:
        self._is_entry = is_entry

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not self._is_entry:
            module.register_forward_pre_hook(lambda _, x: (_gathered(x[0], device_mesh), *x[1:]))
        module.register_forward_hook(lambda _, __, output: _scattered(output, device_mesh))
        return module
