"""Test-time defences. Each is a frozen dataclass of its parameters, with `fit` and `wrap`."""
