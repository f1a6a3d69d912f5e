"""Declares a router's choice of experts for each token, with their scores."""
