"""The dispatcher and its table, the `tuned_` functions, transform rules and `explain`."""
