"""Replay buffers, and the reanalysis of their policy targets."""
