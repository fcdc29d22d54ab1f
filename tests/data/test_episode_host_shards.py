"""Tests what each of several hosts reads and receives from the episode generators."""

import collections
import itertools
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys
from t2r.data import EpisodeInputGenerator, EpisodeLog, ReplayInputGenerator
from t2r.episodes import open_episodes
from t2r.episodes.holdout import Holdout
from t2r.episodes.selection import Selection
from t2r.episodes.video import VideoFile
from t2r.graphs.callbacks import create_python_dataset
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures import episode_files
from tests.fixtures.episode_files import create_episodes
from tests.fixtures.models import create_noop_preprocessor, read_features

TRAIN = ModeKeys.TRAIN
STATE_SPECS = {"state": Spec(3)}
UNEVEN_LENGTHS = (40, 3, 1, 2, 5, 9)
MIXTURE_LENGTHS = (30, 30, 30, 30, 7, 3)
FORMATS = [
    pytest.param(name, marks=() if name in ("rlds", "npz") else pytest.mark.exhaustive)
    for name in episode_files.WRITERS
]


@pytest.fixture(scope="module", autouse=True)
def _single_batch_chunks():
    """The default chunk sizes would read hundreds of epochs of these small datasets."""
    with (
        mock.patch("t2r.records.iteration._CHUNK_ROW_COUNT", 1),
        mock.patch("t2r.data.windows.batching._MAX_CHUNK_WINDOWS", 1),
    ):
        yield


@pytest.fixture
def _disabled_prefetching(monkeypatch):
    """Makes a spy record only the reads for the first batch."""
    monkeypatch.setattr(
        "t2r.data.windows.batching.create_python_dataset",
        lambda create_elements, signature: create_python_dataset(
            lambda: itertools.islice(create_elements(), 1), signature
        ),
    )
    monkeypatch.setattr(
        "t2r.data.windows.source.prefetch_groups", lambda create_groups: create_groups(lambda: None)
    )


def write_episode_log(directory, episodes):
    """Writes one TFRecord file per episode."""
    log = EpisodeLog(directory, {"state": Spec(3, is_sequence=True)})
    for episode in episodes:
        log.write([{"state": episode["state"]}])
    return directory


def read_steps(generator, batch_count, shard, **options):
    """Returns the (episode, step) of each window."""
    states = read_features(generator, STATE_SPECS, TRAIN, batch_count, shard=shard, **options).state
    return [tuple(row) for row in states[:, :2].astype(int).tolist()]


def list_steps(lengths):
    return [(episode, step) for episode, length in enumerate(lengths) for step in range(length)]


@pytest.fixture(scope="module", params=FORMATS)
def uneven_run(request, tmp_path_factory):
    """A generator of streamed episodes of uneven lengths, and two hosts' steps."""
    name = request.param
    write_episodes = write_episode_log if name == "records" else episode_files.WRITERS[name]
    path = write_episodes(tmp_path_factory.mktemp(name) / "data", create_episodes(UNEVEN_LENGTHS))
    generator = EpisodeInputGenerator(path, 8, memory_budget_bytes=1000)
    return generator, [read_steps(generator, 45, (index, 2)) for index in range(2)]


@pytest.fixture(scope="module")
def mixture_run(tmp_path_factory):
    """A mixture of episodes 0 to 3, which are streamed, and 4 and 5, and two hosts' steps."""
    directory = tmp_path_factory.mktemp("mixture")
    episodes = create_episodes(MIXTURE_LENGTHS)
    paths = [
        episode_files.write_npz(directory / "streamed", episodes[:4]),
        episode_files.write_npz(directory / "in_memory", episodes[4:]),
    ]
    generator = EpisodeInputGenerator(paths, 8, [3, 1], memory_budget_bytes=4000)
    return generator, [read_steps(generator, 30, (index, 2)) for index in range(2)]


@pytest.fixture(scope="module", params=range(2))
def replay_run(request, tmp_path_factory):
    """A host index, its replay generator and priorities, and three batches of steps and weights."""
    host_index = request.param
    directory = tmp_path_factory.mktemp("replay")
    EpisodeLog(directory, {"x": Spec([], is_sequence=True)}).write([{"x": np.arange(200)}])
    generator = ReplayInputGenerator(directory, 8, priority_exponent=1, importance_exponent=1)
    preprocessor = create_noop_preprocessor({"x": Spec([])}, {"importance_weight": Spec([])})
    dataset = generator.create_dataset(preprocessor, TRAIN, start_step=5, shard=(host_index, 2))
    priorities = np.arange(1.0, 201) * (1 + host_index)
    generator.buffer.set_priorities(np.arange(200), priorities)
    batches = list(dataset.take(3))
    steps = np.array([features.x for features, _ in batches], int)
    weights = np.array([labels.importance_weight for _, labels in batches])
    return host_index, generator, priorities, steps, weights


@pytest.mark.usefixtures("_disabled_prefetching")
def test_host_decodes_only_videos_of_its_partition(tmp_path):
    path = episode_files.write_lerobot_v2(tmp_path / "data", create_episodes([6] * 4))
    preprocessor = create_noop_preprocessor(STATE_SPECS | {"image": Spec((16, 16, 3), tf.uint8)})
    generator = EpisodeInputGenerator(path, 24, memory_budget_bytes=12_000)
    first_epoch = []
    for host_index, start_step in [(0, 0), (1, 0), (1, 10**9 + 1)]:
        dataset = generator.create_dataset(preprocessor, TRAIN, 0, start_step, (host_index, 2))
        with mock.patch.object(
            VideoFile, "read_frames", autospec=True, side_effect=VideoFile.read_frames
        ) as spy:
            states = next(iter(dataset))[0].state.numpy()  # One batch is one epoch.
        decoded_episodes = sorted(
            {int(Path(call.args[0].path).stem[-1]) for call in spy.call_args_list}
        )
        assert decoded_episodes == sorted(set(states[:, 0]))
        if start_step == 0:
            first_epoch += map(tuple, states[:, :2].tolist())
    assert sorted(first_epoch) == list_steps([6] * 4)


def test_uneven_episodes_weight_steps_equally(uneven_run):
    _, host_steps = uneven_run
    for steps in host_steps:
        assert collections.Counter(steps) == dict.fromkeys(list_steps(UNEVEN_LENGTHS), 3)


@pytest.mark.parametrize("start_step", [2, 41])
def test_uneven_episodes_resume_exactly(uneven_run, start_step):
    generator, host_steps = uneven_run
    actual = read_steps(generator, 4, (1, 2), start_step=start_step)
    assert actual == host_steps[1][4 * start_step :][:16]


def test_host_skips_partition_with_only_held_out_episodes(tmp_path):
    path = episode_files.write_rlds(tmp_path / "data", create_episodes([4, 2, 3, 5]))
    [second_file] = Path(path).glob("*train*00001-of-00002")
    holdout = Holdout(episode_names=[f"{second_file.name}, episode {index}" for index in range(2)])
    generator = EpisodeInputGenerator(path, 4, memory_budget_bytes=1)
    generator.pinned_selections[TRAIN] = [Selection(open_episodes(path), "train", holdout=holdout)]
    for host_index in range(2):
        steps = read_steps(generator, 3, (host_index, 2), start_step=6)
        assert sorted(steps) == list_steps([4, 2])


def test_mixture_partitions_streamed_episodes(mixture_run):
    _, host_steps = mixture_run
    first_episodes, second_episodes = (
        [episode for episode, _ in steps if episode < 4][:60] for steps in host_steps
    )
    assert set(first_episodes).isdisjoint(second_episodes)


def test_mixture_epoch_assigns_each_step_to_one_host(mixture_run):
    _, host_steps = mixture_run
    first_epoch = []
    for steps in host_steps:
        first_epoch += [step for step in steps if step[0] < 4][:60]
        first_epoch += [step for step in steps if step[0] >= 4][:5]
    assert sorted(first_epoch) == list_steps(MIXTURE_LENGTHS)


def test_mixture_keeps_weights_on_each_host(mixture_run):
    _, host_steps = mixture_run
    counts = [sum(episode >= 4 for episode, _ in steps) for steps in host_steps]
    np.testing.assert_allclose(counts, 30, atol=2)


def test_mixture_resumes_exactly_on_host(mixture_run):
    generator, host_steps = mixture_run
    assert read_steps(generator, 3, (1, 2), start_step=27) == host_steps[1][108:]


def test_replay_host_weights_are_inversely_proportional_to_priorities(replay_run):
    *_, priorities, steps, weights = replay_run
    assert steps.shape == (3, 4)
    products = weights * priorities[steps]
    np.testing.assert_allclose(products / products[:, :1], 1, rtol=1e-5)


def test_replay_host_records_only_losses_of_its_rows(replay_run):
    host_index, generator, priorities, steps, weights = replay_run
    losses = np.full((3, 2, 4), 1e9)  # (step, host, row)
    losses[:, host_index] = (1000 + steps) * weights
    generator.record_losses(5 * 8, losses[:1].ravel())
    generator.record_losses(6 * 8, losses[1:].ravel())
    expected = priorities.copy()
    expected[steps] = 1000 + steps
    np.testing.assert_allclose(generator.buffer.get_priorities(np.arange(200)), expected, rtol=1e-5)
