# A graph network, as in GraphSAGE, that classifies each node from its features and its neighbours'.

param features = 64
param classes = 10
param width = 64
param depth = 2

input nodes: float[?count, features]
input edges: mask[?count, ?count]  # true where the row's node hears from the column's

module Neighbours = (Identity, edges) >> Mix

module Layer =
    RMSNorm >> (own: Linear(width)) + (Neighbours >> others: Linear(width)) >> GELU >> out: Linear(width)

model GNN =
    embed: Linear(width)
    >> layers: Repeat(depth, Identity + Layer)
    >> RMSNorm
    >> head: Linear(classes)
