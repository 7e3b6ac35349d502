param width = 2
param smooth = false

input x: float[1]

module Activation = if smooth then Tanh else ReLU

model Net = hidden: Linear(width, bias = true) >> Activation >> out: Linear(1, bias = true)
