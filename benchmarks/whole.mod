# The weights of a whole GPT: blocks.mod between an embedding and a head.
param vocab = 50257
param width = 768
param depth = 12

input tokens: index[?time]

module Block =
    q: Linear(width) >> k: Linear(width) >> v: Linear(width) >> out: Linear(width)
    >> up: Linear(4 * width) >> down: Linear(width)

model Net = embed: Embed(vocab, width) >> blocks: Repeat(depth, Block) >> head: Linear(vocab)
