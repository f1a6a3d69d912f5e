"""Functions from a graph to a graph, and the rules that find fusions in one."""
