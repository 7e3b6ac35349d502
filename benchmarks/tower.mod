# Many small matrices, where the cost of each call outweighs the arithmetic.
param width = 64
param depth = 1000

input x: float[width]

model Net = layers: Repeat(depth, Linear(width))
