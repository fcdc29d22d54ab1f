"""Builds, tracks and stores a model's variables."""
