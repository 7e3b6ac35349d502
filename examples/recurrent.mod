# A language model with a gated linear recurrence in place of attention, as in Griffin.
# Its cache does not grow with the text.

param vocab = 65
param width = 128
param depth = 2

input tokens: index[?time]

module Memory =
    value: Linear(width)
    >> shift: Conv1d(width, 4, groups = width, causal = true)
    >> (Identity, 1 + (keep: Linear(width, bias = true)))
    >> Scan

module Recurrence = RMSNorm >> (gate: Linear(width) >> GELU) * Memory >> out: Linear(width)

module Mlp = RMSNorm >> up: Linear(4 * width) >> GELU >> down: Linear(width)

module Block = Identity + (recurrence: Recurrence) >> Identity + (mlp: Mlp)

model Recurrent =
    embed: Embed(vocab, width) >> blocks: Repeat(depth, Block) >> RMSNorm >> head: Linear(vocab)
