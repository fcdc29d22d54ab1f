"""Compiles, shards and runs steps that were lowered to StableHLO.

This package needs only JAX and NumPy, and Python 3.12. `programs` needs only NumPy.
"""
