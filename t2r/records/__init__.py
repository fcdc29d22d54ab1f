"""Reads and writes tf.Example records.

This file imports nothing, so that `t2r.records.codec` can be used without TensorFlow.
"""
