"""Training benchmarks on JAX devices: one GPU, or one or two CPU devices.

`tasks`, `train_flax` and `train_torch` run on Python 3.12 without TensorFlow, as the harness does.
"""
