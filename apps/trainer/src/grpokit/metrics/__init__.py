"""The figures of a rollout, an update and an evaluation, and the warnings that follow from them."""
