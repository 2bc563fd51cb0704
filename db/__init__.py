"""Storage: the tables, their migrations, and the operations that all writers share. Imports no torch."""

from warptune.db.core.urls import default_url

__all__ = ["default_url"]
