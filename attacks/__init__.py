"""Attacks propose candidate images. The harness, not the attack, decides what they prove."""

import importlib

importlib.import_module("bench")  # it serves the module paths of earlier releases, these too
