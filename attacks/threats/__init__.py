"""What an attacker may do, and what counts as success."""
