"""Attacks propose candidate images. The harness, not the attack, decides what they prove."""
