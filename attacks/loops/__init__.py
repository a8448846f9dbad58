"""The inner loops of AutoAttack's four attacks, with the library's arithmetic and draws.

The library asks the device several questions at each step, and a GPU idles while it answers. These ask at most one.
"""
