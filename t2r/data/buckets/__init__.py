"""Batches sequences by length, so that each batch has one of a few static shapes."""
