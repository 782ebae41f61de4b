"""A model as arrays by name, and how compiled code runs it."""

__all__: list[str] = []
