# Two towers, as in CLIP. The output is [images, captions, 1]: a logit for each pair in the batch.

param channels = 1
param side = 8
param patch = 4
param vocab = 128
param width = 64
param depth = 2
param heads = width // 16

input images: image[channels, side, side]
input captions: index[?time]
input keep: mask[?time]  # false at the captions' padding

module Unit(Place) = Linear(width) >> Heads(heads) >> RMSNorm >> Place

module Attention(Place) =
    RMSNorm
    >> (q: Unit(Place), k: Unit(Place), v: Linear(width) >> Heads(heads))
    >> Attend(scale = 4)
    >> MergeHeads
    >> out: Linear(width)

module Mlp = RMSNorm >> up: Linear(4 * width) >> GELU >> down: Linear(width)
module Block(Place) = Identity + (attn: Attention(Place)) >> Identity + (mlp: Mlp)
module Projection = RMSNorm >> project: Linear(width) >> RMSNorm

module Vision =
    Patches(patch)
    >> (embed: Linear(width)) + (positions: Positions((side / patch) ** 2, width))
    >> (token: Parameter(width), Identity)
    >> Append
    >> blocks: Repeat(depth, Block(Identity))
    >> Select(0)
    >> Projection

module Text =
    embed: Embed(vocab, width) >> blocks: Repeat(depth, Block(Rope)) >> Mean(mask = keep) >> Projection

model CLIP =
    (vision: Vision, captions >> text: Text)
    >> Dot(across_batch = true)
    >> temperature: Gain(init = 10)
