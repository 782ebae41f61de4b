"""From examples to batches, in an order that a run can resume."""

__all__: list[str] = []
