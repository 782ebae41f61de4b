"""Time, state, tasks, the method protocol and the compiled step. No I/O, and no concrete method or model."""

__all__: list[str] = []
