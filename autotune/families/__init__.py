"""The kinds of candidate, one module each, in a folder for each back end."""
