"""Data sets whose examples are the rows of CSV, TSV, JSON Lines or Parquet files."""

from .preference import Preference
from .table import Table

__all__ = ["Preference", "Table"]
