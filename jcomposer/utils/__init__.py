"""Errors, durations, validation and registries, which every package uses. Nothing here imports JAX."""

__all__: list[str] = []
