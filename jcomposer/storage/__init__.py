"""Files and folders on a disk, in an object store or on the web, behind one small interface."""

from .credentials import redact
from .location import Location
from .retries import StorageError, retrying
from .urls import is_url, locate

__all__ = ["Location", "StorageError", "is_url", "locate", "redact", "retrying"]
