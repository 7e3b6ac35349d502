# The Llama that ships with modspec. Declare any of its params or modules here to replace it.

use "modspec:llama.mod"

model Llama = Trunk >> Logits
