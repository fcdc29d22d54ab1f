"""Seeds a model's random generators without changing those of the calling program."""

import contextlib
import random
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from t2r.keras_internals import swap_global_seed_generator
from t2r.models.core.tracking import find_instances


@contextlib.contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seeds the global Python, NumPy, TensorFlow and Keras generators, and restores them on exit.

    `tf.random.set_seed` is not used: it would restart the caller's ops that have their own `seed`.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    eager_context = context.context()
    tensorflow_state = eager_context._seed, getattr(eager_context, "_rng", None)
    # These op seeds differ from those after `tf.random.set_seed(seed)`, whose kernels are cached.
    op_seed_generator = random.Random(f"op seeds {seed}")
    initial_state = op_seed_generator.getstate()
    try:
        random.seed(seed)
        np.random.seed(seed)
        eager_context._seed, eager_context._rng = seed, op_seed_generator
        with KerasSeedScope().activate():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        eager_context._seed, eager_context._rng = tensorflow_state
        if op_seed_generator.getstate() != initial_state:
            # A cached kernel would continue its sequence of random numbers.
            eager_context.clear_kernel_cache()


class KerasSeedScope:
    """Stores a private replacement for the generator that `keras.random` uses with `seed=None`."""

    def __init__(self) -> None:
        self._generator: keras.random.SeedGenerator | None = None  # Keras creates it on first use.

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Installs the replacement in the current thread, inside the context."""
        previous_generator = swap_global_seed_generator(self._generator)
        try:
            yield
        finally:
            self._generator = swap_global_seed_generator(previous_generator)


def seed_current_graph(seed: int) -> None:
    """Sets the seed of the stateful `tf.random` ops of the graph that is being traced, if any."""
    if tf.inside_function():
        tf.compat.v1.get_default_graph().seed = seed


def reseed_layers(model: object) -> None:
    """Redraws, from Python's global generator, the seeds that layers drew at construction."""
    for owner in find_instances(model, keras.random.SeedGenerator | keras.Layer).values():
        if isinstance(owner, keras.random.SeedGenerator):
            seed = owner.get_config()["seed"]
            owner.state.assign([random.randrange(2**30) if seed is None else seed, 0])
        else:
            for name, value in list(vars(owner).items()):
                if isinstance(value, keras.Initializer) and hasattr(value, "seed"):
                    setattr(owner, name, value.from_config(value.get_config()))
