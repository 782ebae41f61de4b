"""The shipped configs."""

__all__: list[str] = []
