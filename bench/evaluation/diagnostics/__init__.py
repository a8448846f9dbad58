"""The preflight's tests for the three common causes of false robustness: noise, the batch, and bad gradients."""
