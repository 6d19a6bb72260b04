"""Collects experience: rollout workers step envs, and an inference worker selects actions."""
