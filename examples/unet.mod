# A U-Net. The image's sides must be multiples of 2 ** levels.

param channels = 1
param width = 16
param levels = 2

input images: image[channels, ?height, ?breadth]

module Conv(out) = Conv2d(out, 3, padding = 1, bias = true) >> ReLU

module Level(below, out) =
    if below == 0 then middle: Conv(out)
    else
        down: Conv(out)
        >> let skip = Identity in
            AvgPool(2)
            >> inner: Level(below - 1, 2 * out)
            >> (Upsample(2), skip)
            >> Concat
            >> up: Conv(out)

model UNet = Level(levels, width) >> head: Conv2d(channels, 1, bias = true)
