"""Backbones and heads put together as the members of an ensemble."""
