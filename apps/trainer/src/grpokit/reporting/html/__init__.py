"""A run's log, and the HTML page made from it. Nothing in this folder imports torch or transformers."""
