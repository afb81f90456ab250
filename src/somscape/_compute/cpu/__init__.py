"""The CPU back end and its kernels."""
