# A residual convolutional classifier. Each stage halves the sides and doubles the channels.
# One rate holds over `width` and `depth`. Over `stages` it does not, and the check warns of that.

param channels = 1
param classes = 10
param width = 32
param stages = 2
param depth = 2  # blocks in a stage
param per_tap = false

input images: image[channels, ?height, ?breadth]

module Conv(out, stride = 1) = Conv2d(out, 3, stride, padding = 1, per_tap = per_tap)

module Branch(out) = RMSNorm >> a: Conv(out) >> ReLU >> b: Conv(out)

module Stage(out, stride) =
    entry: Conv(out, stride)
    >> RMSNorm
    >> blocks: Repeat(depth, Residual(1 / (2 * depth), Branch(out)), mass = 4)

module Stages(count, out) =
    if count == 1 then Stage(out, 1) else earlier: Stages(count - 1, out / 2) >> Stage(out, 2)

model ResNet =
    Stages(stages, width * 2 ** (stages - 1))
    >> ReLU
    >> Mean
    >> RMSNorm
    >> head: Linear(classes)
