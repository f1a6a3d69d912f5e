"""Dispatch, patching, recording and fusing."""
