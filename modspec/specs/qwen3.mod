# Qwen 3: a Llama that normalises each head of q and k.

use "modspec:llama.mod"

module HeadNorm = Norm

model Qwen3 = Trunk >> Logits
