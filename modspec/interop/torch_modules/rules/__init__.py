"""A rule for each torch operation that the language has a counterpart of."""

from modspec.interop.torch_modules.rules import arithmetic, layers, movement, normalization, pooling

__all__ = ["arithmetic", "layers", "movement", "normalization", "pooling"]
