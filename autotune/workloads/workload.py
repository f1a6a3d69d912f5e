"""A workload: how often each problem is called."""

from autotune.ops.problem import Problem

Workload = dict[Problem, int]
