param width = 12
param depth = 4

input point: float[2]

module Layer = Linear(width, bias = true) >> 2 ** 0.5 * ReLU

model Net = hidden: Repeat(depth, Layer) >> out: Linear(1, bias = true)
