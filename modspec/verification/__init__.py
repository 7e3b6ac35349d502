"""Runs a model to test what the compiler says of it: `probe`, `audit` and `certify`."""
