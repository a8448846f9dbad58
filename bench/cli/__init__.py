"""The command line. `main` declares the commands, and the other modules carry them out."""
