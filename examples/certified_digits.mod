# A digit classifier whose Lipschitz constant is enforced. Abs, unlike ReLU, loses none of its
# input's size, so the bound stays tight.

param width = 256
param lipschitz = 20

input pixels: float[64]

module Body = first: Linear(width) >> Abs >> second: Linear(width) >> Abs >> last: Linear(10)

model Classifier = lipschitz * Body(bound = 1)
