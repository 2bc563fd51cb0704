"""`rms_norm_backward`: the gradients of `rms_norm` in one pass over its rows."""
