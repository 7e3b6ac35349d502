# Llama as published. The defaults are SmolLM2-135M's; pretrained.py loads the weights.

param vocab = 49152
param width = 576
param hidden = 1536
param depth = 30
param heads = 9
param kv_heads = 3
param head_width = width // heads
param rope_base = 100000
param eps = 1e-5
param tied = true

input tokens: index[?time]

shared table = Embed(vocab, width)

module Dense(out) = Linear(out)
module Projection(out) = Dense(out)
module Norm = RMSNorm(eps) >> Gain

module Attention =
    (q: Projection(heads * head_width) >> Heads(heads) >> Rope(rope_base),
     k: Dense(kv_heads * head_width) >> Heads(kv_heads) >> Rope(rope_base),
     v: Projection(kv_heads * head_width) >> Heads(kv_heads))
    >> Attend(causal = true, scale = head_width ** 0.5)
    >> MergeHeads
    >> out: Dense(width)

module Mlp = (gate: Dense(hidden) >> SiLU) * (up: Dense(hidden)) >> down: Dense(width)

module Block =
    Identity + (attn_norm: Norm >> attn: Attention) >> Identity + (mlp_norm: Norm >> mlp: Mlp)

module Trunk = table >> blocks: Repeat(depth, Block)
module Logits = norm: Norm >> (if tied then width * Unembed(table) else head: Dense(vocab))

model Llama = Trunk >> Logits
