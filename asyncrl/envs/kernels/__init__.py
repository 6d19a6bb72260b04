"""Runs envs that are written as Numba functions, on the CPU or a GPU."""
