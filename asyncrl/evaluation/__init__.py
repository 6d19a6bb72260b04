"""Runs trained policies: the agent API, evaluation episodes and video recording."""
