"""What an experiment is: suites and options, the registry of defences and attacks, and users' plugins."""
