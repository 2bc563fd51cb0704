"""`scaled_matmul` and `grouped_matmul`, which share their implementations."""
