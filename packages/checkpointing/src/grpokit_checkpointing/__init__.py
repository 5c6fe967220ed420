"""Activation checkpointing and mixed precision with correct gradients."""
