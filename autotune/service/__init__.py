"""Tuning beyond one command: the HTTP service, its clients, and Dask clusters."""
