"""Support for the Gymnasium wrappers around users' envs."""
