param width = 32

input point: float[2]

module Layer = Linear(width, bias = true) >> ReLU

model Net = hidden: Repeat(3, Layer) >> logits: Linear(2)
