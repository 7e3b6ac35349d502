"""A user's module, and the example inputs that it is called with."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from modspec.diagnostics import UsageError

ExampleInputs = Tensor | Sequence[Any] | Mapping[str, Any]


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, example_inputs: ExampleInputs) -> "Call":
        if isinstance(example_inputs, Mapping):
            return cls((), dict(example_inputs))
        if isinstance(example_inputs, tuple | list) and not hasattr(example_inputs, "batch_sizes"):
            return cls(tuple(example_inputs), {})
        return cls((example_inputs,), {})  # One argument, such as a tensor or a packed sequence.

    def map(self, function: Callable[[Tensor], Tensor]) -> "Call":
        return Call(*tree_map_only(Tensor, function, tuple(self)))


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Those in nested tuples, lists and mappings, which `transformers`' outputs are too."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any DDP and `torch.compile` wrappers."""
    if not isinstance(module, nn.Module):
        raise UsageError(f"expected a torch module; got a {type(module).__name__}")
    if isinstance(module, DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def with_examples(built: Any) -> tuple[nn.Module, ExampleInputs | None]:
    """From a module, which may have `example_inputs`, or from `(module, example_inputs)`."""
    module, examples = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
    module = unwrapped(module)
    return module, getattr(module, "example_inputs", None) if examples is None else examples
