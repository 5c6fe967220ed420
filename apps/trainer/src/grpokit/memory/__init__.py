"""Fit each stage into the device's memory."""
