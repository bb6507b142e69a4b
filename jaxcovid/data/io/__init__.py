"""Bytes to pixels and to rows of text."""
