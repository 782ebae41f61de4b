"""Reading users' files, and caching what is made from them."""

__all__: list[str] = []
