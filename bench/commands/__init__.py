"""What each command does. A command returns the text for standard output, and its exit status."""

Outcome = tuple[str, int]
