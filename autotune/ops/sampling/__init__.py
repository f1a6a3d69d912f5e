"""The filters that narrow a row of log-probabilities before a token is drawn from it."""
