# What every spec can use without defining it.

# Only a number has a power, so swapped arguments are an error.
module Residual(rate, branch) = (1 - rate ** 1) * Identity + rate * branch

module Broadcast(part, to = Identity) = (part, to) >> Expand

module Split(count, first = 0) =
    if first + 1 >= count then Chunk(first, count) else (Chunk(first, count), Split(count, first + 1))
