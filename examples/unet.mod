# A U-Net. The image's sides must be multiples of 2 ** levels.

param channels = 1
param width = 32
param levels = 2

input images: image[channels, ?height, ?breadth]

module Conv = Conv2d(width, 3, padding = 1) >> RMSNorm >> ReLU

# Whole skips would halve the inner levels' say at each join. These take 1 / levels of it.
module Level(below) =
    if below == 0 then middle: Conv
    else
        down: Conv
        >> let skip = Identity in
            AvgPool(2)
            >> inner: Level(below - 1)
            >> (Upsample(2), skip / levels ** 0.5)
            >> Concat
            >> up: Conv

model UNet =
    stem: Conv2d(width, 1, bias = true) >> Level(levels) >> head: Conv2d(channels, 1, bias = true)
