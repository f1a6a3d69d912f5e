"""Takes a call of any operation to its winner, through the table of stored entries."""

from autotune.dispatch.state import Dispatcher

dispatcher = Dispatcher()
