# A GPT with no assumption left: its logits are `lipschitz`-Lipschitz in the embedded input, at any
# width, depth and context length.

param vocab = 65
param width = 128
param depth = 2
param heads = width // 32
param lipschitz = 2
param bounded = true

input tokens: index[?time]

# Attention this smooth can barely tell positions apart, so a convolution reads the last few tokens.
# Abs, unlike ReLU, loses none of its input's size.
module Recent = mix: Conv1d(4 * width, 4, causal = true, mass = 3) >> Abs >> down: Linear(width)

module InHeads = Linear(width, heads = heads) >> Heads(heads)

module Attention =
    (q: InHeads >> Rope, k: InHeads >> Rope, v: InHeads)
    >> Attend(causal = true) / 3
    >> MergeHeads
    >> out: Linear(width)

module Mlp = up: Linear(4 * width) >> Abs >> down: Linear(width)

# At this rate the attention layers together keep 0.93 of the size, whatever the depth.
module Block =
    attn: Residual(3 / 2 * (1 - 0.93 ** (1 / depth)), Attention) >> mlp: Residual(1 / depth, Mlp)

module Body =
    embed: Embed(vocab, width)
    >> recent: Recent
    >> blocks: Repeat(depth, Block, mass = 8)
    >> head: Linear(vocab)

model LipschitzGPT = lipschitz * (if bounded then Body(bound = 1) else Body)
