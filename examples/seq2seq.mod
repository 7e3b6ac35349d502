# An encoder and a decoder, with one table for both embeddings and the head.

param vocab = 16
param longest = 16
param width = 64
param depth = 2
param heads = width // 16

input source: index[?source_time]
input keep: mask[?source_time]  # false at the source's padding
input target: index[?time]

shared table = Embed(vocab, width)

module Embedded = table + (positions: Positions(longest, width))
module Unit(from) = from >> Linear(width) >> Heads(heads) >> RMSNorm

module Attention(context, Mix) =
    RMSNorm
    >> (q: Unit(Identity), k: Unit(context), v: (context >> Linear(width) >> Heads(heads)))
    >> Mix(scale = 8)
    >> MergeHeads
    >> out: Linear(width)

module Padded(scale) = Attend(scale = scale, mask = keep)
module Causal(scale) = Attend(scale = scale, causal = true)
module Mlp = RMSNorm >> up: Linear(4 * width) >> ReLU >> down: Linear(width)
module Add(branch) = Identity + branch

module EncoderBlock = attn: Add(Attention(Identity, Padded)) >> mlp: Add(Mlp)
module DecoderBlock =
    attn: Add(Attention(Identity, Causal)) >> cross: Add(Attention(memory, Padded)) >> mlp: Add(Mlp)
module Stack(Block) = Embedded >> blocks: Repeat(depth, Block) >> RMSNorm

let memory = source >> encoder: Stack(EncoderBlock)

model Seq2Seq = target >> decoder: Stack(DecoderBlock) >> width * Unembed(table)
