# A diffusion transformer. A noise level and a class set the scale and shift of each normalisation.

param channels = 1
param side = 8
param patch = 2
param classes = 10
param width = 64
param depth = 2
param heads = width // 16

input images: image[channels, side, side]
input level: float[1]  # from 0 to 1
input label: index[]

module Waves = 4 * Linear(width, bias = true) >> Sin >> Linear(width)

let condition = (time: (level >> Waves)) + (kind: (label >> Embed(classes, width))) >> RMSNorm

module Signal = condition >> Linear(width, init = 0)
module AdaNorm = RMSNorm >> Identity * Broadcast(1 + (scale: Signal)) + Broadcast(shift: Signal)

module Unit = Linear(width) >> Heads(heads) >> RMSNorm

module Attention =
    norm: AdaNorm
    >> (q: Unit, k: Unit, v: Linear(width) >> Heads(heads))
    >> Attend(scale = 4)
    >> MergeHeads
    >> out: Linear(width)

module Mlp = norm: AdaNorm >> up: Linear(4 * width) >> GELU >> down: Linear(width)

module Block = Identity + (attn: Attention) >> Identity + (mlp: Mlp)

model DiT =
    Patches(patch)
    >> (embed: Linear(width)) + (positions: Positions((side / patch) ** 2, width))
    >> blocks: Repeat(depth, Block)
    >> norm: AdaNorm
    >> head: Linear(channels * patch ** 2)
    >> Unpatches(patch)
