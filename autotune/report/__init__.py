"""Shows a store's results as one self-contained web page."""
