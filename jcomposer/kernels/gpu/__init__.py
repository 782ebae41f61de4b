"""Kernels for NVIDIA GPUs, in Pallas, and the check that each must pass on the user's own card."""

__all__: list[str] = []
