"""Runs collector processes during training, so that one command trains on a simulated task."""

import functools
import os
from pathlib import Path
from typing import Any

import gin

from t2r.data.replay.episode_log import list_logged_files
from t2r.envs.collection import collect_episodes
from t2r.errors import T2RError, require_positive
from t2r.processes import WorkerProcess
from t2r.training import Run


@gin.configurable
def play_at_random(
    env: str = gin.REQUIRED, model_dir: str = gin.REQUIRED, episodes: int = 100, **options: Any
) -> str:
    """Collects random episodes into `<model_dir>/replay` if it is empty, and returns its path.

    Args:
        env: A Gymnasium id.
        model_dir: The run directory.
        episodes: The number of episodes.
        **options: Further arguments of `collect_episodes`.
    """
    replay_directory = Path(model_dir).expanduser() / "replay"
    if not list_logged_files(replay_directory):
        collect_episodes(env, replay_directory, episodes=episodes, **options)
    return str(replay_directory)


@gin.configurable
class Collectors:
    """A hook that runs `collect_episodes` on the run's exports, until training ends.

    Args:
        env: A Gymnasium id.
        folder: The replay directory.
        count: The number of collector processes.
        **options: Further arguments of `collect_episodes`, except `seed`.
    """

    def __init__(
        self, env: str = gin.REQUIRED, folder: str = gin.REQUIRED, count: int = 1, **options: Any
    ) -> None:
        require_positive(count=count)
        if "seed" in options:
            raise T2RError(
                "Collectors does not accept a seed: each process and each restart must collect "
                "different episodes."
            )
        self._count = count
        self._collect = functools.partial(collect_episodes, env, os.fspath(folder), **options)
        self._workers: list[WorkerProcess] | None = None

    def __call__(self, run: Run) -> None:
        if run.exporter is None:
            raise T2RError("Collectors requires exports, but this run writes none.")
        if self._workers is None and not run.is_last:
            self._workers = [WorkerProcess() for _ in range(self._count)]
            for worker in self._workers:
                worker.submit(self._collect, export_dir=run.model_dir)
        if self._workers:
            self._workers = [worker for worker in self._workers if _is_collecting(worker)]
        if run.is_last:
            for worker in self._workers or ():
                worker.close()
            self._workers = None


def _is_collecting(worker: WorkerProcess) -> bool:
    """Returns whether the collector is still running, and raises a T2RError if it has failed."""
    if not worker.has_result():
        return True
    try:
        worker.get_result()
    except Exception as error:
        raise T2RError(f"A collector failed: {error}") from error
    finally:
        worker.close()
    return False
