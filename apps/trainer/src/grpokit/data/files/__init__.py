"""Read the files, folders and mixtures that the command names. None of this imports torch."""
