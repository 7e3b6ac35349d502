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
    >> Attend(scale = 4, sensitivity = 1) / 3
    >> MergeHeads
    >> out: Linear(width, mass = 3)

module Mlp = RMSNorm >> up: Linear(4 * width) >> GELU >> down: Linear(width, mass = 3)

module Block(rate) = attn: Residual(rate, Attention) >> mlp: Residual(rate, Mlp)

model ViT =
    Patches(patch)
    >> ((embed: Linear(width)) + (positions: Positions((side / patch) ** 2, width))) / 2
    >> blocks: Repeat(depth, Block(1 / (2 * depth)), mass = 8)
    >> Mean
    >> RMSNorm
    >> head: Linear(classes)
