# GPT-2 as published. The defaults are DistilGPT2's; pretrained.py loads the weights.

param vocab = 50257
param longest = 1024
param width = 768
param depth = 6
param heads = 12
param eps = 1e-5

input tokens: index[?time]

shared table = Embed(vocab, width)

module Dense(out) = Linear(out, bias = true)
module InHeads = Dense(width) >> Heads(heads)
module Norm = LayerNorm(eps) >> gain: Gain >> shift: Bias

module Attention =
    (q: InHeads, k: InHeads, v: InHeads)
    >> Attend(causal = true, scale = (width / heads) ** 0.5)
    >> MergeHeads
    >> out: Dense(width)

module Mlp = up: Dense(4 * width) >> GELU(tanh = true) >> down: Dense(width)

module Block =
    Identity + (attn_norm: Norm >> attn: Attention) >> Identity + (mlp_norm: Norm >> mlp: Mlp)

model GPT2 =
    table + (positions: Positions(longest, width))
    >> blocks: Repeat(depth, Block)
    >> norm: Norm
    >> width * Unembed(table)
