# Mistral: a Llama that attends within a window. A window of 0 has no limit.

use "modspec:llama.mod"

param window = 4096

module Trunk = table >> blocks: Repeat(depth, Block(Attention(window)))

model Mistral = Trunk >> Logits
