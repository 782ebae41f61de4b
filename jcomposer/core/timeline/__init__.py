"""How long a run is, and how far it has come."""

__all__: list[str] = []
