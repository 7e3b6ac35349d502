# Gemma 3's text model. The last block of each `period` sees the whole past, and the others a window.
# A gain here is 1 more than the weight that transformers stores.

use "modspec:qwen3.mod"

param period = 6
param window = 512
param local_rope_base = 10000
param query_scalar = head_width
param softcap = 0  # of the logits; 0 for none

module Scaled(window, Place) = Attention(window, Place, head_width / query_scalar ** 0.5)

module Block(Mix) =
    Identity + (attn_norm: Norm >> attn: Mix >> attn_post_norm: Norm)
    >> Identity + (mlp_norm: Norm >> mlp: Mlp(GELU(tanh = true)) >> mlp_post_norm: Norm)

# Every block has the same mass, and together they have a Llama block's.
module Local(n) = Repeat(n, Block(Scaled(window, Rope(local_rope_base))), mass = n)
module Period = local: Local(period - 1) >> full: Block(Scaled(0, Rotary), mass = 1)

module Trunk =
    width ** 0.5 * table
    >> periods: Repeat(depth // period, Period, mass = 13 * (1 - depth % period / depth))
    >> rest: Local(depth % period, mass = 13 * (depth % period) / depth)

model Gemma3 = Trunk >> Logits >> (if softcap == 0 then Identity else Softcap(softcap))
