"""Plain readings of the IR, which share no logic with the checker or the code generator."""

import math

import torch

from modspec import ir


def example_input(tensor_type, batch=2, time=5):
    shape = [batch, *(time if isinstance(axis, str) else axis for axis in tensor_type.axes)]
    if tensor_type.kind == "index":
        return torch.randint(7, shape)
    return torch.randn(shape, dtype=torch.float64)


def interpret(node, inputs, weights, path=()):
    """The tuple of tensors that `node` computes, with `weights` looked up by key."""

    def run(part, values=inputs, *steps):
        return interpret(part, values, weights, (*path, *steps))

    match node:
        case ir.Apply():
            own = {w.name: weights[".".join(map(str, (*path, w.name)))] for w in node.weights}
            return (primitive(node.primitive, node.input[0], *inputs, **own),)
        case ir.Series():
            for part in node.parts:
                inputs = run(part, inputs)
            return inputs
        case ir.Parallel():
            return sum((run(part) for part in node.parts), ())
        case ir.Sum():
            return tuple(map(sum, zip(*map(run, node.parts), strict=True)))
        case ir.Scaled():
            return tuple(float(node.factor) * value for value in run(node.body))
        case ir.Repeat():
            for index, part in enumerate(copies(node)):
                inputs = run(part, inputs, index)
            return inputs
        case ir.Labelled():
            return run(node.body, inputs, node.label)
    return run(node.body)


def copies(repeat):
    return [
        part for count, part in zip(repeat.counts, repeat.parts, strict=True) for _ in range(count)
    ]


def primitive(p, input_type, x, *others, weight=None, bias=None):
    channel = 1 if input_type.kind == "image" else -1
    match p.name:
        case "Linear":
            return x @ weight.T + (0 if bias is None else bias)
        case "Embed":
            return weight[x] + (0 if bias is None else bias)
        case "Bias":
            return (x.movedim(channel, -1) + bias).movedim(-1, channel)
        case "ReLU":
            return x.clamp(min=0)
        case "Abs":
            return x.abs()
        case "GELU" if p.tanh:
            return x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2
        case "GELU":
            return x * (1 + (x / math.sqrt(2)).erf()) / 2
        case "SiLU":
            return x / (1 + (-x).exp())
        case "Tanh":
            return x.tanh()
        case "Sigmoid":
            return 1 / (1 + (-x).exp())
        case "RMSNorm":
            eps = p.eps if "eps" in p.model_fields_set else torch.finfo(x.dtype).eps
            return x / (x.square().mean(channel, keepdim=True) + eps).sqrt()
        case "Flatten":
            return x.reshape(len(x), -1)
        case "Heads":
            return torch.stack(x.chunk(p.n, -1), -3)
        case "MergeHeads":
            return torch.cat(x.unbind(-3), -1)
        case "Rope":
            time, half = x.shape[-2], x.shape[-1] // 2
            angles = [[t * p.base ** (-i / half) for i in range(half)] for t in range(time)]
            turns = (1j * torch.tensor(angles, dtype=x.dtype)).exp()
            turned = torch.complex(x[..., :half], x[..., half:]) * turns
            return torch.cat([turned.real, turned.imag], -1)
        case "Attend":
            k, v = others
            logits = p.scale * x @ k.mT / x.shape[-1]
            if p.causal:
                logits = logits + torch.full_like(logits, -math.inf).triu(1)
            return logits.softmax(-1) @ v
    raise NotImplementedError(p.name)


def own_norm(report_weight, tensor):
    """A weight's own norm, straight from its definition."""
    tensor = tensor.double()
    if report_weight.weight.norm == "RowRMS()":
        return tensor.square().mean(-1).sqrt().max().item()
    return torch.linalg.matrix_norm(tensor, 2).item() * math.sqrt(tensor.shape[1] / tensor.shape[0])


def modular_norm(report, tensors):
    return max(own_norm(w, tensors[w.key]) / w.scale for w in report.weights if w.scale)
