"""Data and functions that the tests of the episode readers share."""

import json

import numpy as np
import tensorflow as tf

from t2r.data import EpisodeInputGenerator
from t2r.episodes import open_episodes
from t2r.reports.episode_inspection import inspect_episodes
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.episode_files import SIZE, create_episodes
from tests.fixtures.models import create_noop_preprocessor

EPISODES = create_episodes((5, 1, 9, 4, 2))
SPECS = {"state": Spec((3,)), "action": Spec((2,)), "image": Spec((SIZE, SIZE, 3), tf.uint8)}


def read_steps(path, specs, mode="eval", **options):
    """Returns the concatenated features of one pass over a dataset."""
    generator = EpisodeInputGenerator(path, 64, **options)
    batches = list(generator.read_one_pass(create_noop_preprocessor(specs), mode))
    return {key: np.concatenate([features[key] for features, _ in batches]) for key in specs}


def inspect_dataset(path):
    return inspect_episodes(open_episodes(path)).to_json()


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
