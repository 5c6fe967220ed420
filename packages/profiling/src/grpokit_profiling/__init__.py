"""Nested timing spans for torch code, with GPU time and no synchronisation."""
