"""Batches, losses and metrics."""

__all__: list[str] = []
