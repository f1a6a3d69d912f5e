"""A replayed step's attention, which also rotates its new rows and adds them to a page."""
