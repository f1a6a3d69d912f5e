"""Declares the candidates that a search tries, in a folder for each back end."""
