"""`attention`: the forward pass, for prefill and decode."""
