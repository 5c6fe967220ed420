"""Training in several processes. One process is the case of a single rank, and takes the same steps."""
