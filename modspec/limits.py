"""What a spec may ask for. Anything larger is refused before it costs time or memory."""

SOURCE_CHARACTERS = 200_000
"""In a spec and the files that it uses, together."""
NESTING = 100
"""Brackets, operators, labels and module calls inside one another."""
NESTED_REPEATS = 16
"""Python compiles at most 20 loops inside one another."""
ELABORATION_STEPS = 25_000
"""Expressions evaluated and parts built, counting a repeat's body once."""
UNROLLED_PARTS = 1_000_000
ESTIMATED_PARTS = 1_000_000
"""In all the variants of a spec that the growth estimate tries. Later params go without."""
TUPLE_LENGTH = 256
MAGNITUDE = 1e18
AXIS_LENGTH = 2**31 - 1
AXES = 8
USED_FILES = 50
WEIGHTS = 10**14
