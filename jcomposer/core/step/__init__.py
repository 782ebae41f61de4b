"""The compiled training step, the hooks of methods in it, and evaluation."""

__all__: list[str] = []
