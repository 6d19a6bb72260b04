"""Offline tools for run directories: evaluation, plots, ONNX export and sweeps."""
