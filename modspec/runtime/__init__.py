"""The numerical code of a generated package. It imports torch and nothing else of modspec."""
