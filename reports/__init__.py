"""From per-image results to statistics, tables and plots. Nothing here imports torch."""

import importlib

importlib.import_module("bench")  # it serves the module paths of earlier releases, these too
