param width = 64
param depth = 3

input pixels: float[64]

module Branch = RMSNorm >> up: Linear(2 * width) >> ReLU >> down: Linear(width)

model Net =
    first: Linear(width)
    >> blocks: Repeat(depth, Residual(1 / depth, Branch))
    >> RMSNorm
    >> logits: Linear(10)
