"""Sampling on a Ray cluster. Imported only when `--ray` is set."""
