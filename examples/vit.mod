# A vision transformer that classifies the mean of its tokens.

param channels = 1
param side = 8
param patch = 4
param classes = 10
param width = 64
param depth = 2
param heads = width // 16

input images: image[channels, side, side]

module Unit = Linear(width) >> Heads(heads) >> RMSNorm

module Attention =
    RMSNorm
    >> (q: Unit, k: Unit, v: Linear(width) >> Heads(heads))
    >> Attend(scale = 4)
    >> MergeHeads
    >> out: Linear(width)

module Mlp = RMSNorm >> up: Linear(4 * width) >> GELU >> down: Linear(width)

module Block = Identity + (attn: Attention) >> Identity + (mlp: Mlp)

model ViT =
    Patches(patch)
    >> (embed: Linear(width)) + (positions: Positions((side / patch) ** 2, width))
    >> blocks: Repeat(depth, Block)
    >> Mean
    >> RMSNorm
    >> head: Linear(classes)
