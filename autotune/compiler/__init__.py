"""Captures a function of arrays as a graph, puts winners in it, and runs it."""
