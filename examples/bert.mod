# A BERT: an encoder with a head for masked tokens, and one that classifies from the first token.

param vocab = 128
param classes = 2
param width = 128
param depth = 2
param heads = width // 32

input tokens: index[?time]
input segments: index[?time]
input keep: mask[?time]  # false at padding

module Unit = Linear(width) >> Heads(heads) >> RMSNorm >> Rope

module Attention =
    RMSNorm
    >> (q: Unit, k: Unit, v: Linear(width) >> Heads(heads))
    >> Attend(scale = 8, mask = keep)
    >> MergeHeads
    >> out: Linear(width)

module Mlp = RMSNorm >> up: Linear(4 * width) >> GELU >> down: Linear(width)

module Block = Identity + (attn: Attention) >> Identity + (mlp: Mlp)

module Classifier = Select(0) >> pool: Linear(width) >> Tanh >> out: Linear(classes)

model BERT =
    (words: Embed(vocab, width)) + (segments >> sentences: Embed(2, width))
    >> blocks: Repeat(depth, Block)
    >> RMSNorm
    >> (head: Linear(vocab), classifier: Classifier)
