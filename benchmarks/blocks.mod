# The matrices of a GPT-2's blocks, and nothing else: what Muon and its kin are given.
param width = 768
param depth = 1
param bounded = false

input x: float[width]

module Block =
    q: Linear(width) >> k: Linear(width) >> v: Linear(width) >> out: Linear(width)
    >> up: Linear(4 * width) >> down: Linear(width)

model Net = blocks: Repeat(depth, if bounded then Block(bound = 1) else Block)
