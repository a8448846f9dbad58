"""Differentiable stand-ins for a defence whose own gradients are missing or misleading."""
