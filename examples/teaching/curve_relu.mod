param width = 2

input x: float[1]

model Net = hidden: Linear(width, bias = true) >> ReLU >> out: Linear(1, bias = true)
