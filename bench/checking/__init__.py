"""Checks that a plugin keeps to its interface, and that stored evidence still holds."""
