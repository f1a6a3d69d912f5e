"""Finds the problems to tune in command-line text, files and models."""

from autotune.ops.problem import Problem

# Each problem, with the number of times that it is called.
Workload = dict[Problem, int]
