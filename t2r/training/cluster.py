"""Reads the hosts of a run from the environment variable TF_CONFIG."""

import dataclasses
import json
import os
import re

from t2r.errors import T2RError

_TRAINING_ROLES = ("chief", "master", "worker")  # In the order of their host indices.


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The hosts that train together.

    Attributes:
        addresses: 'host:port' for each host, the chief's first. Empty for a single-host run.
        host_index: The index of this process in `addresses`.
        is_evaluator: Whether this process only evaluates the checkpoints that the trainers write.
    """

    addresses: tuple[str, ...] = ()
    host_index: int = 0
    is_evaluator: bool = False


def read_cluster() -> Cluster:
    """Parses TF_CONFIG. If it is unset or empty, or lists one host, the run has a single host.

    Raises:
        T2RError: TF_CONFIG is malformed, or its task is not in its cluster.
    """
    try:
        config = json.loads(os.environ.get("TF_CONFIG", "").strip() or "{}")
        jobs = config.get("cluster") or {}
        task = config.get("task") or {}
        role, index = task.get("type", ""), int(task.get("index", 0))
        addresses = {
            (job, task_index): address
            for job in _TRAINING_ROLES
            for task_index, address in enumerate(jobs.get(job, ()))
        }
    except (ValueError, TypeError, AttributeError) as error:
        raise T2RError(f"TF_CONFIG must be JSON with a cluster and a task: {error}") from error
    if role == "evaluator":
        return Cluster(is_evaluator=True)
    if role not in ("", *_TRAINING_ROLES):
        raise T2RError(
            f"TF_CONFIG has the task type {role!r}, but expected 'chief', 'worker' or 'evaluator'."
        )
    if not all(re.fullmatch(r".+:\d+", str(address)) for address in addresses.values()):
        raise T2RError(f"Each job in TF_CONFIG must be a list of 'host:port', got {jobs}.")
    if len(set(addresses.values())) < len(addresses):
        raise T2RError(f"TF_CONFIG lists an address more than once: {jobs}.")
    if len(addresses) < 2 and not index:
        return Cluster()
    if (role, index) not in addresses:
        raise T2RError(f"The task {task} of TF_CONFIG is not in its cluster {jobs}.")
    return Cluster(tuple(addresses.values()), list(addresses).index((role, index)))
