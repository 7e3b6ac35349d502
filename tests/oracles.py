"""Plain readings of the IR, which share no logic with the checker or the code generator."""

import math
import pkgutil

import torch
import torch.nn.functional as F

from modspec import ir


def example_input(tensor_type, batch=2, time=5):
    shape = [batch, *(time if isinstance(axis, str) else axis for axis in tensor_type.axes)]
    if tensor_type.kind == "index":
        return torch.randint(7, shape)
    if tensor_type.is_packed:
        return (torch.rand(shape) < 0.3).cumsum(-1)
    if tensor_type.kind == "mask":
        return (torch.rand(shape) < 0.7).index_fill(-1, torch.tensor(0), True)
    return torch.randn(shape, dtype=torch.float64)


def example_inputs(model, **sizes):
    return [example_input(tensor, **sizes) for _, tensor in model.inputs]


def interpret_model(model, inputs, weights):
    named = {name: (value,) for (name, _), value in zip(model.inputs, inputs, strict=True)}
    return interpret(model.body, (inputs[0],), weights, named, ())


def interpret(node, inputs, weights, named, path):
    """The tuple of tensors that `node` computes, with `weights` looked up by key."""

    def run(part, values=inputs, *steps):
        return interpret(part, values, weights, named, (*path, *steps))

    match node:
        case ir.Read():
            return named[node.name]
        case ir.Let(parts=(value, body)):
            return interpret(body, inputs, weights, {**named, node.name: run(value)}, path)
        case ir.Shared():
            return interpret(node.body, inputs, weights, named, (node.name,))
        case ir.Apply():
            own = {w.name: weights[".".join(map(str, (*path, w.name)))] for w in node.weights}
            if node.primitive.name == "BatchNorm":
                names = ("running_mean", "running_var")
                own = {name: weights[".".join(map(str, (*path, name)))] for name in names}
                return (primitive(node.primitive, node.input[0], *inputs, **own),)
            if node.mask and node.mask.output[0].kind == "index":
                return (by_expert(*inputs, *named[node.mask.name], **own),)
            if node.mask:
                return (masked(node.primitive, node.input[0], *named[node.mask.name], inputs, own),)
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
        case ir.Labelled() if node.has_layers:
            return run(node.body, inputs, node.label)
    return run(node.body)


def copies(repeat):
    return [
        part for count, part in zip(repeat.counts, repeat.parts, strict=True) for _ in range(count)
    ]


def masked(p, input_type, mask, inputs, own):
    if p.name in ("Attend", "Mean"):
        return primitive(p, input_type, *inputs, mask)
    if p.name in ("Scan", "GRU", "Select"):
        rows = zip(*inputs, mask, strict=True)
        alone = [
            primitive(p, input_type, *(x[None, kept] for x in xs), **own)[0] for *xs, kept in rows
        ]
        if p.name == "Select":
            return torch.stack(alone)
        # Padding holds the state of the last real position before it.
        counts = mask.cumsum(1)
        return torch.stack([F.pad(y, (0, 0, 1, 0))[n] for y, n in zip(alone, counts, strict=True)])
    (x,) = inputs
    if p.name == "Conv1d" and not p.causal:
        return primitive(p, input_type, x * mask[..., None], **own)
    if p.name == "Conv1d":
        result = torch.zeros(*mask.shape, p.out, dtype=x.dtype)
        rows = (row[None, kept] for row, kept in zip(x, mask, strict=True))
        result[mask] = torch.cat([primitive(p, input_type, row, **own)[0] for row in rows])
        return result
    # Padding has the position of the last real one before it.
    return primitive(p, input_type, x, positions=(mask.cumsum(1) - 1).clamp(min=0), **own)


def by_expert(x, chosen, weight, bias=None):
    """Here a routed tensor keeps each token's rows in its own place."""
    return (weight[chosen] @ x[..., None])[..., 0] + (0 if bias is None else bias[chosen])


def routing(p, x, *others):
    match type(p).__name__:
        case "Choose":
            return x.argsort(dim=-1, descending=True)[..., : p.active]
        case "Dispatch":
            return torch.stack([x] * others[0].shape[-1], -2)
    logits, chosen = others
    gates = logits.softmax(-1).gather(-1, chosen)
    gates = gates / gates.sum(-1, keepdim=True) if p.normalize else gates
    return (gates[..., None] * x).sum(-2)


def recurrence(update, width, *sequences):
    states = [torch.zeros(*sequences[0].shape[:-2], width, dtype=sequences[0].dtype)]
    for now in zip(*(x.unbind(-2) for x in sequences), strict=True):
        states.append(update(states[-1], *now))
    return torch.stack(states[1:], -2)


def gru(p, x, weight_ih_l0, weight_hh_l0, bias_ih_l0=0, bias_hh_l0=0):
    def update(state, now):
        a, b, c = (now @ weight_ih_l0.T + bias_ih_l0).chunk(3, -1)
        d, e, f = (state @ weight_hh_l0.T + bias_hh_l0).chunk(3, -1)
        return torch.lerp((c + (a + d).sigmoid() * f).tanh(), state, (b + e).sigmoid())

    return recurrence(update, p.width, x)


def expanded(x, like):
    """To a shape whose channels are last."""
    like = like if like.is_floating_point() else like[..., None]
    while x.dim() < like.dim():
        x = x[:, None]
    return x + torch.zeros(*like.shape[:-1], like.shape[-1] if x.shape[-1] == 1 else 1)


def primitive(p, input_type, x, *others, weight=None, bias=None, positions=None, **more):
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
        case "LeakyReLU":
            return x.where(x > 0, p.leak * x)
        case "ELU":
            return x.where(x > 0, x.exp() - 1)
        case "Mish":
            return x * (1 + x.exp()).log().tanh()
        case "LogSoftmax":
            return x - x.exp().sum(channel, keepdim=True).log()
        case "ConvTranspose2d":
            return torch.conv_transpose2d(x, weight, bias, p.stride, p.padding, p.extra)
        case "Upsample" if p.linear:
            return F.interpolate(x, None, p.factor, "bilinear", p.corners)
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
            return x / (x.square().mean(channel, keepdim=True) + p.eps).sqrt()
        case "Flatten":
            return x.reshape(len(x), -1)
        case "Unflatten":
            return x.reshape(len(x), -1, p.height, p.width)
        case "Transpose":
            return x.mT
        case "Heads":
            return torch.stack(x.chunk(p.n, -1), -3)
        case "MergeHeads":
            return torch.cat(x.unbind(-3), -1)
        case "Rope":
            time, half = x.shape[-2], x.shape[-1] // 2
            angles = [[t * p.base ** (-i / half) for i in range(half)] for t in range(time)]
            turns = (1j * torch.tensor(angles, dtype=x.dtype)).exp()
            if positions is not None:
                turns = turns[positions].view(len(x), *[1] * (x.dim() - 3), time, half)
            turns = turns.conj() if p.clockwise else turns
            if p.interleaved:
                return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turns).flatten(
                    -2
                )
            turned = torch.complex(x[..., :half], x[..., half:]) * turns
            return torch.cat([turned.real, turned.imag], -1)
        case "Attend":
            return attention(p, x, *others)
        case "Unembed":
            return x @ weight.T / x.shape[-1]
        case "Positions":
            leading = x.shape if input_type.kind == "index" else x.shape[:-1]
            return (
                torch.zeros(*leading, 1)
                + weight[slice(leading[-1]) if positions is None else positions]
            )
        case "Gain":
            return (x.movedim(channel, -1) * weight).movedim(-1, channel)
        case "Conv1d" | "Conv2d":
            convolve = torch.conv1d if p.name == "Conv1d" else torch.conv2d
            if getattr(p, "causal", False):
                x = torch.cat([torch.zeros(len(x), (p.kernel - 1) * p.dilation, x.shape[2]), x], 1)
            options = (p.stride, p.padding, p.dilation, p.groups)
            return convolve(x.movedim(channel, 1), weight, bias, *options).movedim(1, channel)
        case "LayerNorm":
            variance, mean = torch.var_mean(x, channel, correction=0, keepdim=True)
            return (x - mean) / (variance + p.eps).sqrt()
        case "Softmax":
            return x.exp() / x.exp().sum(channel, keepdim=True)
        case "Softcap":
            return p.cap * (x / p.cap).tanh()
        case "SquaredReLU":
            return x.clamp(min=0) ** 2
        case "Dropout":
            return x
        case "Custom":
            return pkgutil.resolve_name(p.path)(x, *others)
        case "Sin":
            return x.sin()
        case "Exp":
            return x.exp()
        case "Offset":
            return x + p.value
        case "Parameter":
            return torch.stack([weight] * len(x))
        case "Select":
            return x[:, p.index]
        case "Slice":
            return x.movedim(channel, -1)[..., p.start : p.stop].movedim(-1, channel)
        case "Chunk":
            return x.tensor_split(p.count, channel)[p.index]
        case "Append":
            return torch.cat([each.view(len(x), -1, x.shape[-1]) for each in (x, *others)], 1)
        case "Expand":
            return expanded(x, others[0])
        case "Dot" if p.across_batch or x.dim() == 3:
            return (x[..., :, None, :] * others[0][..., None, :, :]).mean(-1, keepdim=True)
        case "Dot":
            return (x * others[0]).mean(-1, keepdim=True)
        case "Mix" if others[0].is_floating_point():
            return (others[0] * x[:, None]).sum(2)
        case "Mix":
            edges = others[0][..., None]
            return (edges * x[:, None]).sum(2) / edges.sum(2).clamp(min=1)
        case "Unpatches":
            rows, sizes = (
                p.rows or math.isqrt(x.shape[1]),
                per_axis(p.size, torch.empty(0, 0, 0, 0)),
            )
            sides = rows * sizes[0], x.shape[1] // rows * sizes[1]
            return F.fold(x.mT, sides, sizes, stride=sizes)
        case "GroupNorm":
            variance, mean = torch.var_mean(
                groups := x.reshape(len(x), p.groups, -1), -1, correction=0, keepdim=True
            )
            return ((groups - mean) / (variance + p.eps).sqrt()).view_as(x)
        case "BatchNorm":
            mean, variance = more.get("running_mean", 0), more.get("running_var", 0)
            return ((x.movedim(channel, -1) - mean) / (variance + p.eps) ** 0.5).movedim(
                -1, channel
            )
        case "Scan":
            return recurrence(lambda h, v, z: v.lerp(h, z.sigmoid()), x.shape[-1], x, *others)
        case "GRU":
            return gru(p, x, **more)
        case "Experts":
            return routing(p, x, *others)
        case "Multiply":
            return x * others[0]
        case "Concat":
            return torch.cat([x, *others], channel)
        case "Mean" if others:
            return torch.stack([row[kept].mean(0) for row, kept in zip(x, others[0], strict=True)])
        case "Mean":
            return x.flatten(2).mean(2) if input_type.kind == "image" else x.mean(-2)
        case "AvgPool" | "MaxPool":
            x = F.pad(
                x, [p.padding] * 2 * (x.dim() - 2), value=-math.inf if p.name == "MaxPool" else 0
            )
            cut = windows(x, p.kernel, p.stride or p.kernel)
            return cut.mean(-1) if p.name == "AvgPool" else cut.amax(-1)
        case "Patches":
            return windows(x, p.size, p.size).movedim(1, -2).flatten(-2).flatten(1, 2)
        case "Upsample":
            for axis, factor in enumerate(per_axis(p.factor, x), start=2):
                x = x.repeat_interleave(factor, axis)
            return x
    raise NotImplementedError(p.name)


def per_axis(setting, image):
    return setting if isinstance(setting, tuple) else (setting,) * (image.dim() - 2)


def windows(image, kernel, stride):
    cut = image
    for axis, sizes in enumerate(
        zip(per_axis(kernel, image), per_axis(stride, image), strict=True)
    ):
        cut = cut.unfold(axis + 2, *sizes)
    return cut.flatten(image.dim())


def attention(p, q, k, v, *further):
    further = [x for x in further if x is not None]
    bias = next((x for x in further if x.is_floating_point()), None)
    mask = next((x for x in further if x.dim() == 2), None)
    if q.dim() == 4:
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    logits = p.scale * q @ k.mT / q.shape[-1]
    if bias is not None:
        logits = logits + (bias.movedim(-1, 1) if q.dim() == 4 else bias[..., 0])
    kept = torch.ones(len(q), k.shape[-2], dtype=torch.bool) if mask is None else mask
    hidden = [
        [
            [
                (p.causal and j > i) or (p.window and abs(at[i] - at[j]) >= p.window)
                for j in range(len(at))
            ]
            for i in range(q.shape[-2])
        ]
        for at in kept.cumsum(1).tolist()
    ]
    hidden = torch.tensor(hidden).bool().view(len(q), *[1] * (q.dim() - 3), *logits.shape[-2:])
    if mask is not None:
        hidden = hidden | ~mask.view(len(mask), *[1] * (q.dim() - 2), -1)
    return (logits.masked_fill(hidden, -1e30).softmax(-1) * ~hidden) @ v


def own_norm(report_weight, tensor):
    """A weight's own norm, straight from its definition."""
    tensor, norm = tensor.double(), report_weight.weight.norm
    if norm.kind == "RowRMS":
        return tensor.square().mean(-1).sqrt().max().item()
    if norm.kind == "MaxAbs":
        return tensor.abs().max().item()
    if norm.kind == "Transposed":
        matrix = tensor.transpose(0, 1).flatten(1)
        return linear_norm(matrix) * math.sqrt(norm.overlap / tensor[0, 0].numel())
    pieces = [
        each
        for stack in (tensor if norm.batch_axes else [tensor])
        for each in stack.chunk(norm.slices)
    ]
    if norm.kind == "PerTap":
        taps = [tap for piece in pieces for tap in piece.flatten(2).unbind(2)]
        return tensor[0, 0].numel() * max(map(linear_norm, taps))
    return max(linear_norm(piece.flatten(1)) for piece in pieces)


def linear_norm(matrix):
    return torch.linalg.matrix_norm(matrix, 2).item() * math.sqrt(matrix.shape[1] / matrix.shape[0])


def modular_norm(report, tensors):
    return max(own_norm(w, tensors[w.key]) / w.scale for w in report.weights if w.scale)
