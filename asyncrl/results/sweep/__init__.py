"""Grid sweeps: trial generation, local and Slurm execution, and reports."""
