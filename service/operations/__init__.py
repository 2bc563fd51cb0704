"""What the routes, the pages and the serverless command line do, with every check of their input."""

from warptune.service.operations.facade import Operations

__all__ = ["Operations"]
