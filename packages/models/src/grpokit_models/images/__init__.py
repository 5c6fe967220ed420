"""Images in a text: what a processor makes of them, their encoding, and their place in a pass."""
