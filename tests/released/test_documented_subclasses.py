"""Subclasses that follow the docs of release 0.1.0, and their linked example, still work."""

import dataclasses

import numpy as np
import tensorflow as tf

from t2r import ModeKeys
from t2r.data import (
    AbstractInputGenerator,
    Episode,
    EpisodeInputGenerator,
    EpisodeReader,
    open_episodes,
)
from t2r.data.abstract_input_generator import Batches
from t2r.preprocessors import NoOpPreprocessor
from t2r.specs import ExtendedTensorSpec

STATES = np.float32([[1], [2], [3]])


class StateReader(EpisodeReader):
    format = "states"
    path = "states"
    keys = ("state",)

    def _episodes(self, split, rng):
        return [Episode(0, "states, episode 0", len(STATES), lambda key, steps: STATES[steps])]


class StateGenerator(AbstractInputGenerator):
    def _create_batches(self, request):
        dataset = tf.data.Dataset.from_tensor_slices(STATES).batch(request.batch_size)
        return Batches(dataset, lambda states: ({"state": states}, None))


def read_states(generator):
    preprocessor = NoOpPreprocessor(lambda mode: {"state": ExtendedTensorSpec((1,))})
    [(features, _)] = generator.create_dataset(preprocessor, ModeKeys.PREDICT)
    return features["state"].numpy().tolist()


def test_reader_subclass_provides_batches():
    assert read_states(EpisodeInputGenerator(StateReader())) == [[1], [2], [3]]


def test_episode_can_be_derived_by_replacing_fetch():
    [episode] = open_episodes(StateReader()).episodes()
    negated = dataclasses.replace(episode, fetch=lambda key, steps: -episode.fetch(key, steps))
    assert negated.read("state", 1).tolist() == [[-2], [-3]]


def test_generator_subclass_provides_batches():
    assert read_states(StateGenerator()) == [[1], [2], [3]]
