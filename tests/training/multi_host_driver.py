"""The processes of the multi-host tests. `launch_hosts` must run in a new network namespace.

python -m tests.training.multi_host_driver launch_hosts DIRECTORY HOST_COUNT OPTIONS_JSON
"""

import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

HOST_PORT, DATA_SERVICE_PORT = 23451, 23452
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
TIMEOUT_SECONDS = 400


def start_process(*arguments, **options):
    command = [sys.executable, "-m", "tests.training.multi_host_driver", *arguments]
    return subprocess.Popen(command, **options)


def print_json(value):
    """Prints one line with a single write, so that the lines of several hosts do not interleave."""
    print(json.dumps(value) + "\n", end="", flush=True)


def is_suspended(process):
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def launch_hosts(directory, host_count, options_json):
    """Prints each host's exit code, and the seconds between the first exit and the last."""
    with socket.socket() as control_socket:  # A new namespace starts with loopback disabled.
        fcntl.ioctl(control_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    addresses = [f"127.0.0.{10 + index}:{HOST_PORT}" for index in range(int(host_count))]
    services, hosts = [], []
    try:
        if json.loads(options_json).get("data_service"):
            services.append(start_process("run_data_service"))
        for index in range(len(addresses)):
            config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
            environment = os.environ | {"TF_CONFIG": json.dumps(config)}
            hosts.append(
                start_process("run_host", directory, str(index), options_json, env=environment)
            )
        exit_times = wait_for_exits(hosts)
        exit_codes = [-signal.SIGSTOP if host.poll() is None else host.returncode for host in hosts]
        print_json({"exit_codes": exit_codes, "exit_seconds": max(exit_times) - min(exit_times)})
    finally:
        for process in services + hosts:
            process.kill()


def wait_for_exits(processes):
    """Returns the time at which each process exited or was suspended."""
    exit_times = {}
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while len(exit_times) < len(processes) and time.monotonic() < deadline:
        for process in processes:
            if process.poll() is not None or is_suspended(process):
                exit_times.setdefault(process.pid, time.monotonic())
        time.sleep(0.05)
    return list(exit_times.values())


def run_host(directory, host_index, options_json):
    """Trains, with `workload`, `failure`, `increments_bias` and the trainer's options."""
    import jax

    from t2r.training import train_eval_model, trainer
    from tests.training.multi_host_workloads import create_train_arguments, increment_bias

    options = json.loads(options_json)
    arguments = create_train_arguments(directory, options.pop("workload"))
    hooks = [increment_bias] if options.pop("increments_bias", False) else []
    failing_host_index, failure_kind = options.pop("failure", (None, None))
    if failing_host_index == int(host_index):
        inject_failure(trainer.Trainer, failure_kind)
    jax_events = []
    jax.monitoring.register_event_listener(lambda name, **_: jax_events.append(name))
    with mock.patch("t2r.training.trainer.plot_metrics"):
        result = train_eval_model(**arguments | options, hooks=hooks)
    for name in ("cache_misses", "cache_hits"):
        result[name] = jax_events.count(f"/jax/compilation_cache/{name}")
    print_json(result | {"host": int(host_index), "listeners": list_listening_addresses()})


def inject_failure(trainer_class, kind):
    """Exits, or raises the signal named `kind`, before step 7 and after step 4 has been saved."""
    run_steps = trainer_class._run_steps

    def fail_or_run_steps(trainer, *arguments):
        if trainer.run.step == 6:
            while not trainer.manager.list_steps():
                time.sleep(0.05)
            if kind == "exit":
                sys.exit("injected failure")
            os.kill(os.getpid(), signal.Signals[kind])
        return run_steps(trainer, *arguments)

    trainer_class._run_steps = fail_or_run_steps


def list_listening_addresses():
    """Returns the addresses of this process's listening TCP sockets."""
    addresses = set()
    for path in Path("/proc/self/fd").iterdir():
        if "socket" in str(path.resolve()):
            with socket.socket(fileno=os.dup(int(path.name))) as open_socket:
                if open_socket.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    addresses.add(open_socket.getsockname()[0].removeprefix("::ffff:"))
    return sorted(addresses)


def run_data_service():
    import tensorflow as tf

    service = tf.data.experimental.service
    dispatcher = service.DispatchServer(service.DispatcherConfig(DATA_SERVICE_PORT))
    service.WorkerServer(service.WorkerConfig(dispatcher.target.split("://")[1])).join()


if __name__ == "__main__":
    import t2r  # noqa: F401  It enables oneDNN, which must precede the import of TensorFlow.

    globals()[sys.argv[1]](*sys.argv[2:])
