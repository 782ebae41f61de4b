"""Labelled medical volumes."""

__all__: list[str] = []
