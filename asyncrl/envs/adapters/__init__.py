"""Adapters from third-party env APIs to `VecEnv`."""
