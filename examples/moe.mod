# A GPT whose MLPs are mixtures of experts. Each token goes to `active` of them.

param vocab = 65
param width = 128
param depth = 2
param heads = width // 32
param experts = 8
param active = 2

input tokens: index[?time]

module Unit = Linear(width) >> Heads(heads) >> RMSNorm >> Rope

module Attention =
    RMSNorm
    >> (q: Unit, k: Unit, v: Linear(width) >> Heads(heads))
    >> Attend(causal = true, scale = 8)
    >> MergeHeads
    >> out: Linear(width)

module Mlp(hidden) = (gate: Linear(hidden) >> SiLU) * (up: Linear(hidden)) >> down: Linear(width)

# Every token also goes through one shared expert.
module Mixture = RMSNorm >> Experts(experts, active, Mlp(width)) + (common: Mlp(width))

module Block = Identity + (attn: Attention) >> Identity + (moe: Mixture)

model MoE =
    embed: Embed(vocab, width) >> blocks: Repeat(depth, Block) >> RMSNorm >> head: Linear(vocab)
