"""`rotary`: the rotary position embedding of queries and keys, in one pass."""
