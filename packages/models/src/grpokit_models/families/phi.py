"""Phi 1 to 4."""

from grpokit_models.family import TINY_WINDOW, Family

PHI = Family("phi", "Phi-1, Phi-2")
PHI3 = Family("phi3", "Phi-3, Phi-4", sliding_window=True, tiny=TINY_WINDOW)
