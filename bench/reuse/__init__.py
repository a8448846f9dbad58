"""What is stored already, and whether it still holds."""
