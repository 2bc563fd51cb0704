"""`rms_norm` and `quantise`: one pass over the rows of activations, at the speed of memory."""
