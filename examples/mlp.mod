# A residual MLP for a table. `--table` sets `features` and `outputs` from its columns.

param features = 16
param outputs = 10
param width = 64
param depth = 2

input row: float[features]

module Branch = RMSNorm >> up: Linear(2 * width, bias = true) >> GELU >> down: Linear(width)

model MLP =
    first: Linear(width, bias = true)
    >> blocks: Repeat(depth, Identity + Branch)
    >> RMSNorm
    >> last: Linear(outputs, bias = true)
