"""From a checked model to the files of a Python package."""
