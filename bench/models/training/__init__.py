"""Trains the models of the RFI paper's Table 1, and the demo's. The harness only loads what this writes."""
