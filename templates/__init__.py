"""The templates of a generated package."""
