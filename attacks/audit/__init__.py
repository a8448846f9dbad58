"""The adaptive attacks that test a defence's gain, with no help from its author, and the tests of those attacks.

adaptive.py         the adaptive attacks, which differ in their surrogate of the defence
surrogate_pgd.py    the search that they all run on it
hidden_networks.py  finds the networks that a defence runs itself
feature_matching.py an attack on the features, for defences that only change the head
gates.py, rays.py   two attacks with searches of their own. The first has one in branches/, for gates that it can't see
ranking.py          a short trial, which decides which attacks are worth running
checks.py           tests that the best attack works, with fidelity.py, planting.py and longer_runs.py
"""
