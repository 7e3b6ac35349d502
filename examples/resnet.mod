# A residual convolutional classifier. Each later stage halves the sides and doubles the channels.
# One rate holds over `width` and `depth`. Over `stages` it does not, and the check warns of that.

param channels = 1
param classes = 10
param width = 32
param stages = 2
param depth = 2  # blocks in a stage
param per_tap = false

input images: image[channels, ?height, ?breadth]

module Conv(out) = Conv2d(out, 3, padding = 1, per_tap = per_tap)
module Activation = norm: BatchNorm >> ReLU
module Branch(out) = conv: Conv(out) >> Activation

module Stage(out, Pool) =
    entry: Conv(out)
    >> Pool
    >> Activation
    >> blocks: Repeat(depth, Identity + Branch(out) / depth, mass = 4)

module Stages(count, out) =
    if count == 1 then Stage(out, Identity)
    else earlier: Stages(count - 1, out / 2) >> Stage(out, MaxPool(2))

model ResNet = Stages(stages, width * 2 ** (stages - 1)) >> Mean >> head: Linear(classes, mass = 4)
