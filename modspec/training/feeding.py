"""Calls a user's module on the tensors of a batch."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from modspec.interop.calls import Call, tensors_in, with_examples
from modspec.training.data.tensors import TARGETS

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Fed(nn.Module):
    """Calls a module as a generated model is called: on a batch's tensors, for its predictions."""

    def __init__(self, built: Any) -> None:
        super().__init__()
        self.inner, examples = with_examples(built)
        call = Call.of(() if examples is None else examples)
        arguments = inspect.signature(self.inner.forward).parameters
        named = [name for name, each in arguments.items() if each.kind not in _VARIADIC]
        required = [name for name in named if arguments[name].default is inspect.Parameter.empty]
        self.keywords = {k: x for k, x in call.kwargs.items() if not TARGETS.fullmatch(k)}
        names = [*named, *(f"input_{number}" for number in range(len(call.args) + 1))]
        given = self.keywords or dict(zip(names, call.args, strict=False))
        self.examples = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        """The tensors of the example, by the name of their argument."""
        self.inputs = list(self.examples) or required or names[:1]
        self.unfed = [
            name for name in named if name not in self.inputs and not TARGETS.fullmatch(name)
        ]
        self.output_count: int | None = None
        """How many of the tensors that it returns are predictions. None passes on its result."""

    def arguments(self, inputs: Sequence[Tensor]) -> Sequence[Tensor] | dict[str, Any]:
        """For the module itself: by keyword if its example was."""
        if not self.keywords:
            return inputs
        return self.keywords | dict(zip(self.inputs, inputs, strict=True))

    def forward(self, *inputs: Tensor) -> Any:
        given = self.arguments(inputs)
        result = self.inner(**given) if isinstance(given, dict) else self.inner(*given)
        if self.output_count is None:
            return result
        outputs = [x for x in tensors_in(result) if x.dim()][: self.output_count]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
