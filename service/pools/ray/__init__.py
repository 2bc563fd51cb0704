"""The pool of a Ray cluster's GPUs. It needs the extra `ray`."""
