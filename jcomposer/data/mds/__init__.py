"""MDS shards, as MosaicML's `streaming` writes them: an index → shards in a cache → samples → batches."""

__all__: list[str] = []
