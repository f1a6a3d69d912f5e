"""Verifying and timing candidates, in a child process."""
