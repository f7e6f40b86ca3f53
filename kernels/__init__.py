"""Device code. It knows nothing of plans or of torch."""
