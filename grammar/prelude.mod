# What every spec can use without defining it.

module Residual(rate, branch) = (1 - rate) * Identity + rate * branch
