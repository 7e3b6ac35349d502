# Mixtral: a Mistral whose MLPs are mixtures of experts.

use "modspec:mistral.mod"

param experts = 8
param active = 2

module Mixture = Experts(experts, active, Mlp, normalize = true)
module Trunk = table >> blocks: Repeat(depth, Block(Attention(window), Mixture))

model Mixtral = Trunk >> Logits
