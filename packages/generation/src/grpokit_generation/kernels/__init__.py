"""Triton kernels. Only an engine on a GPU imports them."""
