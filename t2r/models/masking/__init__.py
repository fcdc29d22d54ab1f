"""Runs Keras networks on padded sequences."""
