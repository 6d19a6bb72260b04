"""Env backends, which implement the `VecEnv` interface."""
