"""Metrics, the console, and the wandb and TensorBoard writers."""
