"""Device code that several scaled implementations share."""
