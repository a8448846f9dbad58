Output = tuple[str, int]
"""What a command returns: the text for standard output, and its exit status."""
