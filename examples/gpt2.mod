# The GPT-2 that ships with modspec. Declare any of its params or modules here to replace it.

use "modspec:gpt2.mod"

model GPT2 = Trunk >> Logits
