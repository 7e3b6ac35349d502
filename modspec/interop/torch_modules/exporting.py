"""Runs `torch.export` quietly, and marks each operation with the line that it comes from."""

import contextlib
import inspect
import io
import itertools
import linecache
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from modspec.diagnostics import UsageError
from modspec.interop.calls import Call
from modspec.interop.torch_modules.inputs import BATCH
from modspec.interop.torch_modules.operations import name_of

_NOT_THE_USERS = (str(Path(torch.__file__).parent) + os.sep, "<frozen", contextlib.__file__)
_MASK_READER = "torch.nn.modules.transformer._detect_is_causal_mask"
_LINE = "modspec line"


def exported(module: nn.Module, call: Call) -> Any:
    try:
        # torch's layers read a mask's values to choose a kernel, which no trace can.
        hint = mock.patch(_MASK_READER, lambda _, is_causal, *__: bool(is_causal), create=True)
        with quietly(), hint, _Lines():
            program = torch.export.export(module, call.args, call.kwargs, strict=False)
    except Exception as failure:  # The module's own code may raise anything.
        reason = str(failure).strip().partition("\n")[0]
        raise UsageError(
            f"torch.export cannot trace the module on a batch of {BATCH} examples, taken along "
            f"each input's first axis: {type(failure).__name__}: {reason}"
        ) from failure
    _divide_first(program.graph)
    return program


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A failed export prints its whole graph, and a stack of torch's own calls."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


class _Lines(TorchFunctionMode):
    """torch itself keeps only the frames of functions that are called `forward`."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        frame: Any = inspect.currentframe()
        while (frame := frame.f_back).f_code.co_filename.startswith(_NOT_THE_USERS):
            pass
        place = frame.f_code.co_filename, frame.f_lineno
        if tracing := get_proxy_mode():
            nodes = reversed(tracing.tracer.graph.nodes)
            for node in itertools.takewhile(lambda each: _LINE not in each.meta, nodes):
                node.meta[_LINE] = None if place[0] == __file__ else place
        return result


def location_of(node: Node) -> str:
    """The innermost line that is not torch's own, and the layer."""
    path, kind = list(node.meta.get("nn_module_stack", {"": ("", "module")}).values())[-1]
    layer = f"in the {kind.rpartition('.')[2]}" + f" `{path}`" * bool(path)
    if not (place := node.meta.get(_LINE)):
        return layer
    return f"{layer}, at {place[0]}, line {place[1]}\n    {linecache.getline(*place).strip()}"


def _divide_first(graph: Graph) -> None:
    """`gain * (x - mean) / deviation` becomes `gain * ((x - mean) / deviation)`.

    The normalisation is then a stretch without weights.
    """
    for quotient in list(graph.nodes):
        product = quotient.args[0] if quotient.target is torch.ops.aten.div.Tensor else None
        if isinstance(product, Node) and name_of(product) == "mul" and len(product.users) == 1:
            gain, centred = product.args
            if getattr(gain, "op", "") == "placeholder" and isinstance(quotient.args[1], Node):
                quotient.prepend(product)
                product.target, quotient.target = quotient.target, product.target
                product.args, quotient.args = (centred, quotient.args[1]), (gain, product)
