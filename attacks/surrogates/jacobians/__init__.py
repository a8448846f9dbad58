"""Linear maps from the input to what the base model receives, learned by probing."""
