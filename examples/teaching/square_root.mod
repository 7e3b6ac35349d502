param width = 16

input x: float[1]

module Layer = Linear(width, bias = true) >> Tanh

model Net = hidden: Repeat(2, Layer) >> out: Linear(1, bias = true)
