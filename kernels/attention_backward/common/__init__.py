"""What the backward pass's implementations share."""
