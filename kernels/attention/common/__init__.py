"""What several attention implementations share."""
