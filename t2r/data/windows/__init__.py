"""Samples windows of steps from episodes."""
