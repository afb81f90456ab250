"""Sources for in-memory and Dask data."""
