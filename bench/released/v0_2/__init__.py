"""What release 0.2 had, and our own code no longer has."""
