"""StarCoder2."""

from grpokit_models.family import TINY_WINDOW, Family

STARCODER2 = Family("starcoder2", "StarCoder2", sliding_window=True, tiny=TINY_WINDOW)
