"""Executors, on threads and on Dask clusters."""
