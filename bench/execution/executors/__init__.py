"""The places where jobs can run: this machine, and a Slurm cluster. All processes meet in the store."""
