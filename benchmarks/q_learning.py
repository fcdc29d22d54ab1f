"""Action selection with CEM, and sampling from prioritized replay."""

import tempfile
import time

import keras
import numpy as np
import tensorflow as tf

from benchmarks.latency import report_latency
from benchmarks.subjects import report_metric
from t2r.cli.config import Config
from t2r.data import DefaultRandomInputGenerator
from t2r.data.replay import IMPORTANCE_WEIGHT, ReplayBuffer
from t2r.episodes.windows import LoadedSegment, WindowPlan
from t2r.layers import SpatialSoftmaxTower
from t2r.models import CriticModel
from t2r.policies import CEMPolicy
from t2r.reference import ReachCritic
from t2r.specs import ExtendedTensorSpec
from t2r.training import train_eval_model

SAMPLE_COUNT = 64
ELITE_COUNT = 6
CEM_ROUND_COUNT = 3
ACTION_SIZE = 4
IMAGE = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
BATCH_SIZE = 256
REPLAY_CAPACITY = 1_000_000
EPISODE_LENGTH = 25


class CameraCritic(CriticModel):
    def __init__(self) -> None:
        super().__init__()
        self.tower = SpatialSoftmaxTower()
        dense = keras.layers.Dense
        self.head = keras.Sequential([dense(128, "relu"), dense(128, "relu"), dense(1)])

    def get_state_specification(self):
        return {"image": ExtendedTensorSpec(IMAGE.shape, tf.uint8)}

    def get_action_specification(self):
        return ExtendedTensorSpec(ACTION_SIZE)

    def encode_state(self, state, mode):
        return self.tower(state["image"])

    def q_func(self, state, action, mode):
        return self.head(tf.concat([state, action], 1))


def write_export(directory: str) -> None:
    """Writes t2r's export, and a SavedModel of the same network that only scores actions."""
    model = CameraCritic()
    train_eval_model(model, DefaultRandomInputGenerator(4), None, 1, model_dir=f"{directory}/run")

    @tf.function(
        input_signature=[
            tf.TensorSpec(IMAGE.shape, tf.uint8),
            tf.TensorSpec([SAMPLE_COUNT, ACTION_SIZE]),
        ]
    )
    def score_actions(image, actions):
        embedding = tf.tile(model.encode_state({"image": image[None]}, "infer"), [SAMPLE_COUNT, 1])
        return {"q": model.q_func(embedding, actions, "infer")[:, 0]}

    root = tf.Module()
    root.weights = [v.value for v in (*model.tower.variables, *model.head.variables)]
    tf.saved_model.save(root, f"{directory}/scorer", score_actions)


def run_cem_t2r(directory: str) -> None:
    policy = CEMPolicy(f"{directory}/run")
    report_latency(lambda: policy.select_action(IMAGE), 0.5)


def run_cem_numpy_loop(directory: str) -> None:
    root = tf.saved_model.load(f"{directory}/scorer")
    rng = np.random.default_rng(0)
    signature = root.signatures["serving_default"]

    def select_action() -> np.ndarray:
        image = tf.constant(IMAGE)
        best_action, best_q = None, -np.inf
        actions = rng.uniform(-1, 1, (SAMPLE_COUNT, ACTION_SIZE))
        for _ in range(CEM_ROUND_COUNT):
            q = signature(image=image, actions=tf.constant(np.float32(actions)))["q"].numpy()
            if q.max() > best_q:
                best_action, best_q = actions[q.argmax()], q.max()
            elites = actions[np.argpartition(q, -ELITE_COUNT)[-ELITE_COUNT:]]
            actions = rng.normal(elites.mean(0), elites.std(0), actions.shape).clip(-1, 1)
        return best_action

    report_latency(select_action, 0.5)


def prepare_replay(directory: str) -> None:
    """Does nothing: the buffer is filled in memory, and the config collects its own episodes."""


def sample_replay(directory: str, batch_count: int = 1) -> None:
    """Samples batches of windows, and sets their priorities. Training samples eight per call."""
    specs = ReachCritic(weighted=True).preprocessor.get_in_specs("train")
    del specs[f"labels/{IMPORTANCE_WEIGHT}"]
    plan = WindowPlan(specs)
    rng = np.random.default_rng(0)
    buffer = ReplayBuffer(plan, REPLAY_CAPACITY)
    rows = {
        track: (0, np.ones((EPISODE_LENGTH, *track.spec.shape), track.spec.dtype.name))
        for track in plan.offset_ranges
    }
    episode = LoadedSegment(range(EPISODE_LENGTH), EPISODE_LENGTH, rows)
    buffer.add_episodes({str(index): episode for index in range(REPLAY_CAPACITY // EPISODE_LENGTH)})

    def sample_and_update() -> None:
        indices, _, _ = buffer.sample(batch_count * BATCH_SIZE, rng)
        buffer.set_priorities(indices, rng.random(batch_count * BATCH_SIZE) + 0.01)

    report_latency(sample_and_update, 0.5, batch_count)


def run_qtopt_steps(directory: str, *bindings: str) -> None:
    """Measures a step of configs/qtopt.gin, without a collector."""
    start_time = time.perf_counter()

    def report_step_time(run) -> None:
        nonlocal start_time
        report_metric((time.perf_counter() - start_time) / 600 * 1e6)
        start_time = time.perf_counter()

    Config(["configs/qtopt.gin"], ["STEPS = 1000000", *bindings], tempfile.mkdtemp(dir=directory))
    train_eval_model(
        hooks=[report_step_time], export=False, log_every_steps=600, save_checkpoints_steps=600_000
    )
