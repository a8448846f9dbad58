"""What to measure: settings, suites, plugins, and the identity of each."""
