import collections
import functools
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from t2r.data import EpisodeInputGenerator, fit_statistics
from t2r.episodes import Episode, IndexedReader
from t2r.errors import T2RError
from t2r.preprocessors import Normalize
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.episode_files import WRITERS, create_episodes, write_rlds
from tests.fixtures.models import create_noop_preprocessor

LENGTHS = (40, 3, 25, 60, 1, 31)
EPISODES = create_episodes(LENGTHS)
ALL_STEPS = [(index, step) for index, length in enumerate(LENGTHS) for step in range(length)]
STATE_SPECS = {"state": Spec(3)}
IMAGE_SPECS = STATE_SPECS | {"image": Spec((2, 16, 16, 3), tf.uint8, window=(-1, 0))}
OPTIONAL_SPECS = IMAGE_SPECS | {"image": Spec.from_spec(IMAGE_SPECS["image"], is_optional=True)}

ShuffledRun = collections.namedtuple("ShuffledRun", "generator budget features steps")


class ArrayReader(IndexedReader):
    format = "arrays"

    def __init__(self, episode_arrays):
        self.read_counts = collections.Counter()
        episodes = [
            Episode(
                index,
                f"episode {index}",
                len(arrays["state"]),
                functools.partial(self.fetch_rows, arrays),
            )
            for index, arrays in enumerate(episode_arrays)
        ]
        super().__init__("arrays", list(episode_arrays[0]), episodes)

    def fetch_rows(self, arrays, key, steps):
        self.read_counts[key] += 1
        return arrays[key][steps].copy()


def read_batches(generator, specs, mode="train", batch_count=-1, **options):
    dataset = generator.create_dataset(create_noop_preprocessor(specs), mode, **options)
    with generator.explaining_errors(mode):
        batches = [features for features, _ in dataset.take(batch_count)]
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def get_steps(features):
    """Returns the (episode index, step) of each window."""
    return [tuple(row) for row in features["state"][:, :2].astype(int).tolist()]


@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=4),
    window=st.sets(st.integers(-6, 9), min_size=1, max_size=4).map(sorted),
    stride=st.integers(1, 3),
    pad_edges=st.booleans(),
    budget=st.sampled_from([500, 2**20]),
)
def test_windows_match_a_reference_loop(lengths, window, stride, pad_edges, budget):
    lengths = [*lengths, 20]
    expected = []
    for index, length in enumerate(lengths):
        steps = range(length)
        if not pad_edges:
            steps = [step for step in steps if step + window[0] >= 0 and step + window[-1] < length]
        for step in steps[::stride]:
            actions = [[10 * index, -min(max(step + offset, 0), length - 1)] for offset in window]
            mask = [0 <= step + offset < length for offset in window]
            expected.append(([index, step, 0.5], actions, mask))
    options = {"stride": stride, "pad_edges": pad_edges, "memory_budget_bytes": budget}
    generator = EpisodeInputGenerator(ArrayReader(create_episodes(lengths)), 7, **options)
    specs = STATE_SPECS | {"action": Spec((len(window), 2), window=window)}
    features = read_batches(generator, specs, "eval")
    columns = (features[key].tolist() for key in ("state", "action", "action_in_episode"))
    assert list(zip(*columns, strict=True)) == expected


@pytest.fixture(
    scope="module",
    params=[(name, budget) for name in ("hdf5", "rlds") for budget in (2**30, 60_000, 12_000)],
    ids=str,
)
def shuffled_run(request, tmp_path_factory):
    format_name, budget = request.param
    path = WRITERS[format_name](tmp_path_factory.mktemp("shuffled") / "data", EPISODES)
    generator = EpisodeInputGenerator(path, 8, memory_budget_bytes=budget)
    features = read_batches(generator, IMAGE_SPECS, batch_count=60, seed=3)
    return ShuffledRun(generator, budget, features, get_steps(features))


def test_each_epoch_is_a_new_permutation(shuffled_run):
    epoch_size = len(ALL_STEPS)
    first_epoch = shuffled_run.steps[:epoch_size]
    second_epoch = shuffled_run.steps[epoch_size : 2 * epoch_size]
    assert sorted(first_epoch) == sorted(second_epoch) == ALL_STEPS
    assert first_epoch != second_epoch


def test_shuffled_images_stay_aligned_with_states(shuffled_run):
    expected = [
        EPISODES[index]["image"][[max(step - 1, 0), step], 0, 0, 0]
        for index, step in shuffled_run.steps
    ]
    np.testing.assert_equal(shuffled_run.features["image"][:, :, 0, 0, 0], expected)


@pytest.mark.parametrize("start_step", [7, 33])
def test_resuming_continues_the_order(shuffled_run, start_step):
    features = read_batches(
        shuffled_run.generator,
        IMAGE_SPECS,
        batch_count=60 - start_step,
        seed=3,
        start_step=start_step,
    )
    assert get_steps(features) == shuffled_run.steps[8 * start_step :]


def test_host_receives_its_slice_of_each_batch(shuffled_run):
    # Streamed data is sliced only if it has fewer units than hosts.
    host_count = 2 if shuffled_run.budget == 2**30 else 8
    shard = (1, host_count)
    features = read_batches(shuffled_run.generator, IMAGE_SPECS, batch_count=5, seed=3, shard=shard)
    rows = [row for row in range(40) if row % 8 * host_count // 8 == 1]
    assert get_steps(features) == [shuffled_run.steps[row] for row in rows]


@pytest.mark.parametrize("budget", [2**30, 2000])
def test_reader_may_return_an_iterator(budget):
    class IteratorReader(ArrayReader):
        def _episodes(self, split, rng):
            return iter(super()._episodes(split, rng))

    generator = EpisodeInputGenerator(IteratorReader(EPISODES), 160, memory_budget_bytes=budget)
    assert sorted(get_steps(read_batches(generator, STATE_SPECS, batch_count=1))) == ALL_STEPS


def test_holdout_consists_of_entire_episodes():
    generator = EpisodeInputGenerator(ArrayReader(create_episodes([3] * 50)), 30, eval_fraction=0.2)
    training_steps = get_steps(read_batches(generator, STATE_SPECS, batch_count=4))
    eval_steps = get_steps(read_batches(generator, STATE_SPECS, "eval"))
    assert not {index for index, _ in training_steps} & {index for index, _ in eval_steps}
    assert (len(set(training_steps)), len(eval_steps)) == (117, 33)  # 11 of the 50 episodes.


@pytest.fixture(scope="module")
def mixture_generator(tmp_path_factory):
    """Mixes an RLDS dataset with a dataset that has no images, and states of at least 100."""
    path = write_rlds(tmp_path_factory.mktemp("mixture") / "data", EPISODES)
    reader = ArrayReader(
        [{"q": episode["state"] + [100, 0, 0], "state": episode["action"]} for episode in EPISODES]
    )
    return EpisodeInputGenerator([path, reader], 20, weights=[3, 1], rename=[{}, {"state": "q"}])


@pytest.fixture(scope="module")
def mixture_features(mixture_generator):
    return read_batches(mixture_generator, OPTIONAL_SPECS, batch_count=20)


def test_mixture_applies_weights_and_renames(mixture_features):
    is_second_dataset = mixture_features["state"][:, 0] >= 100
    assert set(is_second_dataset.reshape(20, 20).sum(1)) <= {4, 5, 6}


def test_mixture_pads_a_missing_optional(mixture_features):
    is_second_dataset = mixture_features["state"][:, 0] >= 100
    np.testing.assert_equal(mixture_features["image_present"], ~is_second_dataset)
    assert not mixture_features["image"][is_second_dataset].any()


def test_mixture_resumes_exactly(mixture_generator, mixture_features):
    features = read_batches(mixture_generator, OPTIONAL_SPECS, batch_count=9, start_step=11)
    assert get_steps(features) == get_steps(mixture_features)[220:]


def test_mixture_combines_encoded_and_raw_images(tmp_path):
    datasets = [write_rlds(tmp_path / "data", EPISODES), ArrayReader(EPISODES)]
    features = read_batches(EpisodeInputGenerator(datasets, 16), IMAGE_SPECS, batch_count=4)
    expected = [EPISODES[index]["image"][step] for index, step in get_steps(features)]
    np.testing.assert_equal(features["image"][:, 1], expected)


@pytest.fixture(scope="module")
def streaming_usage():
    """The peak memory and the read counts for streaming one 64 MB episode within 8 MiB."""
    wide_values = np.broadcast_to(np.float32(1), (4000, 4096))
    reader = ArrayReader([{"state": np.zeros((4000, 3)), "wide": wide_values}])
    generator = EpisodeInputGenerator(reader, 16, memory_budget_bytes=2**23)
    dataset = generator.create_dataset(create_noop_preprocessor({"wide": Spec(4096)}), "train")
    tracemalloc.start()
    window_count = sum(len(features.wide) for features, _ in dataset.take(300))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert window_count == 4800
    return peak_bytes, reader.read_counts


def test_streaming_respects_the_memory_budget(streaming_usage):
    peak_bytes, _ = streaming_usage
    assert peak_bytes < 3 * 2**23  # The budget, plus the prefetched batches.


def test_streaming_reads_only_requested_keys_and_steps(streaming_usage):
    _, read_counts = streaming_usage
    assert set(read_counts) == {"wide"}
    assert read_counts["wide"] < 1.5 * 4800  # The windows, and the prefetched chunks.


@pytest.fixture(scope="module")
def fitted_normalizer():
    """A Normalize for two-step windows of one episode, its generator, and its statistics."""
    normalizer = Normalize(lambda mode: {"state": Spec((2, 3), window=(-1, 0))})
    generator = EpisodeInputGenerator(ArrayReader(create_episodes([3])))
    return normalizer, generator, fit_statistics(normalizer, generator)["Normalize/features/state"]


def test_statistics_exclude_edge_padding(fitted_normalizer):
    *_, statistics = fitted_normalizer
    # The windows contain the steps (0), (0, 1) and (1, 2).
    assert (statistics["count"], statistics["mean"][1]) == (5, pytest.approx(0.8))


def test_edge_padding_is_normalized(fitted_normalizer):
    normalizer, generator, _ = fitted_normalizer
    features, _ = next(generator.read_one_pass(normalizer, "eval"))
    assert features.state[0, 0, 1] == features.state[0, 1, 1] < 0


@pytest.mark.parametrize(
    ("specs", "options", "message"),
    [
        ({"stat": Spec(3)}, {}, "no key 'stat'. Did you mean 'state'.*features/stat"),
        ({"state": Spec(4)}, {}, r"is float32 \(3,\), but .* float32 \(4,\)"),
        ({"state": Spec((2, 3))}, {}, "set the spec's `window`"),
        ({"state": Spec(3, window=(0, 1))}, {}, "must start with 2"),
        ({"state": Spec(3, tf.int32)}, {}, r"expected int32, .* 0\.5"),
        ({"state": Spec(3, is_sequence=True)}, {}, "fixed shape"),
        ({"x": Spec(2)}, {"rename": {"x": "state[2:4]"}}, "out of range: a step has 3 values"),
        ({"state": Spec((2, 3), window=(0, 99))}, {"pad_edges": False}, "as long as a window"),
    ],
)
def test_spec_that_does_not_match_the_data_is_rejected(specs, options, message):
    with pytest.raises(T2RError, match=message):
        read_batches(EpisodeInputGenerator(ArrayReader(EPISODES), **options), specs, batch_count=1)


@pytest.mark.parametrize("budget", [2**30, 20_000])
def test_image_shape_error_names_the_episode(budget, tmp_path):
    episodes = create_episodes(LENGTHS)
    episodes[2]["image"] = episodes[2]["image"][:, :8]
    path = write_rlds(tmp_path / "data", episodes)
    with pytest.raises(T2RError, match="00000-of-00002, episode 2: 'image' contains 8x16x3 PNG"):
        read_batches(
            EpisodeInputGenerator(path, memory_budget_bytes=budget), IMAGE_SPECS, batch_count=10
        )


@pytest.mark.parametrize("budget", [2**30, 2000])
def test_find_non_finite_names_the_episode_and_step(budget, tmp_path):
    episodes = create_episodes(LENGTHS)
    episodes[3]["state"][7, 0] = np.nan
    path = write_rlds(tmp_path / "data", episodes)
    generator = EpisodeInputGenerator(path, memory_budget_bytes=budget)
    generator.create_dataset(create_noop_preprocessor(STATE_SPECS), "train")
    assert generator.find_non_finite("train").endswith("episode 0, step 7: 'state' is not finite.")
