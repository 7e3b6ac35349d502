# Llama with its weights frozen, and a low-rank update to each q and v.

use "modspec:llama.mod"

param rank = 8

# These replace llama.mod's own.
shared table = Embed(vocab, width, mass = 0)
module Dense(out) = Linear(out, mass = 0)
module Biased(out) = Linear(out, bias = true, mass = 0)
module Norm = RMSNorm(eps) >> Gain(mass = 0)

module Projection(out) =
    (base: Layer(out, qkv_bias)) + (down: Linear(rank) >> up: Linear(out, init = 0))

model LoRA = Trunk >> Logits
