"""The dispatcher and its table, the `tuned_` functions, transform rules and `explain`."""

from autotune.dispatch.state import Dispatcher

dispatcher = Dispatcher()
