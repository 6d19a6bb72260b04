"""The checks and the report of `asyncrl doctor`. Only their subprocesses import torch."""
