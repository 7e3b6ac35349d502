# Llama 2 and 3. The defaults are SmolLM2-135M's.

param vocab = 49152
param width = 576
param hidden = 1536
param depth = 30
param heads = 9
param kv_heads = 3
param head_width = width // heads
param eps = 1e-5
param tied = true
param qkv_bias = false
param out_bias = false
param mlp_bias = false
param attention_dropout = 0

# As `Rope` takes them. A context of 0 slows every frequency by the factor.
param rope_base = 100000
param rope_factor = 1
param rope_context = 0
param rope_slow = 1
param rope_fast = 4
param yarn = false

input tokens: index[?time]

shared table = Embed(vocab, width)

module Dense(out) = Linear(out)
module Biased(out) = Linear(out, bias = true)
module Layer(out, bias) = if bias then Biased(out) else Dense(out)
module Projection(out) = Layer(out, qkv_bias)
module Norm = RMSNorm(eps) >> Gain
module HeadNorm = Identity

module Rotary =
    if rope_factor == 1 then Rope(rope_base)
    else if rope_context == 0 then Rope(rope_base, factor = rope_factor)
    else Rope(rope_base, factor = rope_factor, context = rope_context,
              slow = rope_slow, fast = rope_fast, yarn = yarn)

module Attention(window = 0, Place = Rotary, scale = head_width ** 0.5) =
    (q: Projection(heads * head_width) >> Heads(heads) >> q_norm: HeadNorm >> Place,
     k: Layer(kv_heads * head_width, qkv_bias) >> Heads(kv_heads) >> k_norm: HeadNorm >> Place,
     v: Projection(kv_heads * head_width) >> Heads(kv_heads))
    >> Attend(causal = true, scale = scale, window = window, dropout = attention_dropout)
    >> MergeHeads
    >> out: Layer(width, out_bias)

module Mlp(Activation = SiLU) =
    (gate: Layer(hidden, mlp_bias) >> Activation) * (up: Layer(hidden, mlp_bias))
    >> down: Layer(width, mlp_bias)

module Block(Mix = Attention, Feed = Mlp) =
    Identity + (attn_norm: Norm >> attn: Mix) >> Identity + (mlp_norm: Norm >> mlp: Feed)

module Trunk = table >> blocks: Repeat(depth, Block)
module Logits = norm: Norm >> (if tied then width * Unembed(table) else head: Dense(vocab))

model Llama = Trunk >> Logits
