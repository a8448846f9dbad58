"""Gets an experiment done: checks its input, plans it, and runs its tasks on this machine or on Slurm."""
