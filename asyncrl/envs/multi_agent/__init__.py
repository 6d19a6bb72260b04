"""PettingZoo envs. The package is imported only to read its registry; the rest is duck-typed."""
