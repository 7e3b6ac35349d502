# GPT-2. The defaults are DistilGPT2's, without its dropout.

param vocab = 50257
param longest = 1024
param width = 768
param hidden = 4 * width
param depth = 6
param heads = 12
param eps = 1e-5
param tied = true
param embedding_dropout = 0
param attention_dropout = 0
param residual_dropout = 0

input tokens: index[?time]

shared table = Embed(vocab, width)

module Dense(out) = Linear(out, bias = true)
module InHeads = Dense(width) >> Heads(heads)
module Norm = LayerNorm(eps) >> gain: Gain >> shift: Bias
module Drop(p) = if p == 0 then Identity else Dropout(p)

module Attention =
    (q: InHeads, k: InHeads, v: InHeads)
    >> Attend(causal = true, scale = (width / heads) ** 0.5, dropout = attention_dropout)
    >> MergeHeads
    >> out: Dense(width)

module Mlp = up: Dense(hidden) >> GELU(tanh = true) >> down: Dense(width)

module Block =
    Identity + (attn_norm: Norm >> attn: Attention >> Drop(residual_dropout))
    >> Identity + (mlp_norm: Norm >> mlp: Mlp >> Drop(residual_dropout))

module Trunk =
    table + (positions: Positions(longest, width))
    >> Drop(embedding_dropout)
    >> blocks: Repeat(depth, Block)

module Logits = norm: Norm >> (if tied then width * Unembed(table) else head: Linear(vocab))

model GPT2 = Trunk >> Logits
