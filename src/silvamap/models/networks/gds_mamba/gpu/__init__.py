"""Triton kernels for the steps of GDS-Mamba that take PyTorch many passes over memory."""
