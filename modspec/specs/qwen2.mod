# Qwen 2 and 2.5: a Llama with biases on q, k and v.

use "modspec:llama.mod"

param qkv_bias = true

model Qwen2 = Trunk >> Logits
