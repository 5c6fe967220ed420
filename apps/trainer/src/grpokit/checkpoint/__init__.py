"""What a run writes to its folder and to the Hub, and how it is read back."""
