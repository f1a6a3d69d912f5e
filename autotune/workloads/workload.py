"""A workload: how often each problem is called."""

from autotune.problem import Problem

Workload = dict[Problem, int]
