"""MiniGrid tasks as Numba functions that match the `minigrid` package step for step."""
