"""Option resolution, process topology and the outer training loop."""
