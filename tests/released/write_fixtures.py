"""Stores every format with the installed t2r, from synthetic data, and records the results.

    python -m tests.released.write_fixtures OUTPUT.tar.xz

Run it once for a release that changes a format, with that release. Never replace an archive.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from t2r import ModeKeys, predictors
from t2r.data import ArrayInputGenerator, RecordWriter, fit_statistics, fitting
from t2r.envs import collect_episodes
from t2r.policies import CEMPolicy, MetaPolicy, RegressionPolicy
from t2r.specs import ExtendedTensorSpec, make_random_numpy
from tests.released import runs

STATISTICS_ROW_COUNTS = (1, 2, 50, 20_000)


def write_records(rng):
    examples = []
    with RecordWriter(
        "records", runs.RECORD_SPECS, num_shards=2, validation_fraction=0.2
    ) as writer:
        for index in range(60):
            state = rng.exponential(size=3).astype(np.float32)
            example = {
                "state": state,
                "force": rng.random(2, np.float32),
                "target": state[:2] - 2 * state[2],
                "label": index % 3,
                "image": rng.integers(0, 4, (12, 12, 3), np.uint8) * 80,
                "photo": np.full((8, 8, 3), 4 * index, np.uint8),
                "time": np.array([1e9 + index / 3]),
                "name": f"example {index}",
                "contacts": np.arange(index % 4, dtype=np.int32),
            }
            if index % 2:
                example["touch"] = rng.random(2, np.float32)
            writer.write(example, group=index // 3)
            examples.append({key: np.asarray(value).tolist() for key, value in example.items()})
    return examples


def write_sequences(rng):
    with RecordWriter("sequences", runs.SEQUENCE_SPECS, compression="GZIP") as writer:
        for length in rng.integers(5, 11, 24):
            speed = rng.normal(size=(length, 2)).astype(np.float32)
            symbols = rng.integers(0, 3, rng.integers(1, 3))
            writer.write({"speed": speed, "position": speed.cumsum(0), "symbols": symbols})


def write_episodes(rng):
    state = rng.normal(size=(40, 3)).astype(np.float32)
    np.savez_compressed(
        "episodes.npz",
        state=state,
        action=state[:, :2] + rng.normal(0, 0.3, (40, 2)).astype(np.float32),
        image=rng.integers(0, 4, (40, 12, 12, 3), np.uint8) * 80,
        task=np.repeat(["push left", "pull", "push", "pull left"], 10),
        episode_ends=[10, 20, 30, 40],
    )


def write_statistics(rng, row_count):
    """The dimensions are skewed, far from zero, constant, binary, rarely nonzero and integral."""
    values = np.column_stack(
        [
            rng.lognormal(size=row_count),
            rng.normal(1000, 1, row_count),
            np.full(row_count, 0.1),
            rng.random(row_count) < 0.3,
            rng.random(row_count) < 0.002,
            rng.integers(0, 5, row_count),
        ]
    )
    generator, statistics, expected = ArrayInputGenerator({"x": values}), {}, {}
    for name, preprocessor in runs.create_fitted_preprocessors(6).items():
        statistics |= fit_statistics(preprocessor, generator)
        if name == "bins":
            outputs = np.tile(np.arange(100)[:, None], 6)
            edges = preprocessor.statistics["features/x"].estimate_quantiles(np.linspace(0, 1, 101))
            expected["bin_edges"] = edges
            expected["inputs"] = np.float32(values[:50])
            features, _ = preprocessor.preprocess({"x": expected["inputs"]}, None, ModeKeys.EVAL)
            expected["bin_indices"] = features.x
        else:
            outputs = np.tile([[-1.0], [1.0]], 6)
        expected[name] = {"outputs": outputs, "inputs": preprocessor.inverse("features/x", outputs)}
    Path(f"statistics_{row_count}.json").write_text(fitting.serialize_statistics(statistics))
    return expected


def record_policy(name, rng):
    """Returns the observations and actions of one episode, for the runs that have a policy."""
    path, expected = f"runs/{name}", {}
    observations = [{"state": rng.normal(size=3), "task": "pull left"} for _ in range(5)]
    if name == "critic":
        policy = CEMPolicy(path, seed=0)
        observations = [{"state": rng.normal(size=8)} for _ in range(3)]
    elif name == "maml":
        policy, observations = MetaPolicy(path), [{"x": [0.25]}, {"x": [-0.5]}]
        expected["demonstrations"] = [{"x": [[0.0], [0.5], [1.0]], "y": [[1.0], [2.0], [3.0]]}]
        policy.adapt(expected["demonstrations"])
    elif name in ("mixture_head", "discrete_head", "flow_head"):
        policy = RegressionPolicy(path, seed=0)
    else:
        return None
    policy.reset()
    actions = [policy.select_action(observation) for observation in observations]
    return expected | {
        "class": type(policy).__name__,
        "observations": observations,
        "actions": actions,
    }


def write_run(name, rng):
    runs.train_run(name, runs.STORED_STEP, export=True)
    directory = Path("runs", name)
    predictor = predictors.ExportedSavedModelPredictor(directory)
    specs = {k: ExtendedTensorSpec(**s) for k, s in predictor.get_feature_specification().items()}
    features = dict(make_random_numpy(specs, 3, sequence_length=6, seed=1))
    if "task" in features:
        features["task"] = ["push left", "pull", "lift"]
    expected = {
        "features": features,
        "dtypes": {key: spec.dtype.name for key, spec in specs.items()},
        "outputs": predictor.predict(features),
        "has_litert": isinstance(predictors.load(directory), predictors.LiteRTPredictor),
        "policy": record_policy(name, rng),
    }
    # These repeat other files, and the names of event files hold the host's name.
    for subdirectory in ("events", "export/best"):
        shutil.rmtree(directory / subdirectory)
    (directory / "curves.png").unlink()
    with tempfile.TemporaryDirectory() as backup:
        shutil.copytree(directory, f"{backup}/run")
        expected["resumed"] = runs.train_run(name, runs.RESUMED_STEP, export=False)
        shutil.rmtree(directory)
        shutil.copytree(f"{backup}/run", directory)
    return expected


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(output):
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        expected = {"records": write_records(rng)}
        write_sequences(rng)
        write_episodes(rng)
        collect_episodes("t2r/Reach-v0", "replay", episodes=3, seed=0)
        expected["statistics"] = {n: write_statistics(rng, n) for n in STATISTICS_ROW_COUNTS}
        expected["runs"] = {name: write_run(name, rng) for name in runs.RUNS}
        expected["variable_shapes"] = {
            name: runs.get_variable_shapes(create()) for name, create in runs.LARGE_MODELS.items()
        }
        text = json.dumps(expected, default=lambda array: np.asarray(array).tolist())
        Path("expected.json").write_text(text)
        with tarfile.open(output, "x:xz") as archive:
            archive.add(".", filter=remove_owner)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
