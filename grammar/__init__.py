"""The grammar of `.mod` files, and the prelude that is written in it."""
