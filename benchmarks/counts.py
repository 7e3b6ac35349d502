"""Count a GPU step's launches, bytes and arithmetic on GPT-2 small's blocks, without a GPU.

The step runs on torch's meta device, with the choices that it makes for CUDA. A torch operation is
one launch, and moves each operand and result once, even an operand that it is given twice. A
Triton kernel is one launch, and moves each tensor that it reads or writes once.
"""

import argparse
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import modspec
from measures import heading

HERE = Path(__file__).parent


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches = self.bytes = self.kernel_flops = 0

    def launch(self, tensors: Iterable[object]) -> None:
        self.launches += 1
        # An axis that is broadcast has stride 0, and is read once.
        for tensor in (each for each in tensors if isinstance(each, Tensor)):
            stored = tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]
            self.bytes += stored.nbytes

    def __torch_dispatch__(
        self, operation: Any, _: object, args: Sequence[Any] = (), kwargs: Mapping | None = None
    ) -> Any:
        result, name = operation(*args, **(kwargs or {})), operation.__name__
        is_free = operation.is_view or "empty" in name or "_unsafe_view" in name
        if operation.namespace == "aten" and not is_free:
            # `copy_` does not read what it overwrites. A `_foreach_` in place returns nothing.
            read = args[1:] if "copy_" in name else args
            self.launch(tree_leaves([read, args[0] if result is None else result]))
        return result


def counted_kernels(package: ModuleType, traffic: Traffic) -> object:
    """A backend that charges for each Triton kernel, in place of running it."""

    def measure_rows(_: object, gradients: Any, sizes: Tensor) -> None:
        charge(*gradients.parts, sizes)

    def advance(step: Any) -> Tensor:
        momenta = [stack for name, stack in step.state.items() if "momentum" in name]
        charge(*step.given.parts, *momenta, *momenta, directions := torch.empty_like(momenta[0]))
        return directions

    def product(left: Tensor, right: Tensor, addend: Tensor | None = None, **_: float) -> Tensor:
        count, side, inner = left.shape
        operands = {id(t.untyped_storage()): t for t in (left, right, addend) if t is not None}
        charge(*operands.values(), out := left.new_empty(count, side, side))
        tiles = -(-side // 128)
        traffic.kernel_flops += count * side**2 * inner * (tiles + 1) // tiles
        return out

    def descend(step: Any, updates: Tensor, lengths: Tensor, _: Tensor) -> None:
        charge(*step.weights, *step.weights, updates, lengths)

    def norms(stack: Tensor, axis: int) -> Tensor:
        kept = stack.new_empty(stack.select(axis, 0).shape, dtype=torch.float64)
        charge(stack, kept)
        return kept.unsqueeze(axis)

    def charge(*tensors: Tensor) -> None:
        traffic.launch(tensors)

    return package._runtime.optim.backend.Backend(measure_rows, advance, product, descend, norms)


def count(name: str, step: Callable[[], object], traffic: Traffic) -> None:
    step()
    traffic.launches = traffic.bytes = traffic.kernel_flops = 0
    with FlopCounterMode(display=False) as arithmetic, traffic:
        step()
    flops = arithmetic.get_total_flops() + traffic.kernel_flops
    print(f"| {name} | {traffic.launches} | {traffic.bytes / 1e9:.2f} | {flops / 1e12:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--depth", type=int, default=12)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", r"warning\[drift\]")  # These blocks have no residuals.
    package = modspec.load(HERE / "blocks.mod", width=options.width, depth=options.depth)
    runtime = package._runtime
    with torch.device("meta"):
        model = package.Net()
    for weight in model.parameters():
        weight.grad = torch.empty_like(weight)

    heading("One step", "Optimizer", "Launches", "GB moved", "TFLOP")
    count("`torch.optim.Muon`", torch.optim.Muon(model.parameters()).step, Traffic())
    with (
        mock.patch.dict(runtime.devices.TUNINGS, meta=runtime.devices.TUNINGS["cuda"]),
        # Meta tensors have no autocast, and no values to count skipped steps by.
        mock.patch.object(torch, "autocast"),
        mock.patch.object(runtime.optim.guard.SkipCounter, "record"),
    ):
        for name, settings in {"": {}, ", weight decay": {"weight_decay": 0.1}}.items():
            for has_kernels in (False, True):
                traffic, optimizer = Traffic(), package.NetOptimizer(model, **settings)
                optimizer.param_groups[0]["scale_factors"] = ()
                if has_kernels:
                    optimizer._stepper._backend = counted_kernels(package, traffic)
                count(f"modspec{', Triton' * has_kernels}{name}", optimizer.step, traffic)


if __name__ == "__main__":
    main()
