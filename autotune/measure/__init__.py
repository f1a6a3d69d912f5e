"""Verifies and times candidates, in a child process."""
