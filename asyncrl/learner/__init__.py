"""The learner: its loop, batchers, target functions and algorithms."""
