"""`attention_backward`: the gradients of `attention`."""
