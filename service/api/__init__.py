"""The HTTP layer: thin routes over `Operations`, and the checks that every request passes."""
