"""The benchmarks. A job is a module, a function, and its arguments after the data directory."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """A preparation job, and the subjects whose metrics are compared."""

    unit: str
    prepare: tuple
    subjects: dict[str, tuple]
    pairs: dict[str, tuple[str, str]] | None = None  # By default, 't2r' against each peer.
    rounds: int = 15
    requires_gpu: bool = False
    concurrent_warmup: bool = False  # Timed rounds are sequential in either case.
    skips_failures: bool = False  # Whether a failed job is reported as skipped instead of raising.
    environment: dict[str, str] = dataclasses.field(default_factory=dict)  # Added for every job.

    def get_comparisons(self) -> dict[str, tuple[str, str]]:
        default_pairs = {
            peer: ("t2r", peer) for peer in self.subjects if not peer.startswith("t2r")
        }
        return default_pairs | (self.pairs or {})

    def compute_speedup(self, t2r_metric: float, peer_metric: float) -> float:
        """Returns a ratio that is above 1 if t2r has a higher rate, or a lower time or size."""
        is_rate = self.unit.endswith("/s")
        return t2r_metric / peer_metric if is_rate else peer_metric / t2r_metric


def _create_training_benchmark(
    task: str, pairs: dict | None = None, **extra_subjects: tuple
) -> Benchmark:
    subjects = {
        "t2r": ("train_t2r", "train", task),
        "keras": ("train_keras", "train_default", task),
        "keras_tuned": ("train_keras", "train_tuned", task),
        "torch": ("train_torch", "train", task),
    }
    return Benchmark(
        "steps/s", ("train_data", "write_data", task), subjects | extra_subjects, pairs
    )


def _create_xla_benchmark(task: str) -> Benchmark:
    subjects = {
        name: ("train_t2r", "train", task, {"jit_compile": jit_compile})
        for name, jit_compile in {"t2r": None, "xla_on": True, "xla_off": False}.items()
    }
    return Benchmark("steps/s", ("train_data", "write_data", task), subjects, rounds=7)


def _create_replica_benchmark(task: str) -> Benchmark:
    subjects = {
        "t2r": ("train_t2r", "train", task, {"num_replicas": 2}),
        "keras_tuned": ("train_keras", "train_tuned", task, 2),
    }
    return Benchmark("steps/s", ("train_data", "write_data", task), subjects)


def _create_camera_benchmark(image_size: int) -> Benchmark:
    names = ("t2r", "tf_data", "decode_only")
    subjects = {name: ("input_pipelines", f"read_camera_{name}", image_size) for name in names}
    return Benchmark("images/s", ("input_pipelines", "write_camera"), subjects, rounds=9)


def _create_rlds_benchmark(unit: str, rounds: int) -> Benchmark:
    names = ("t2r", "tf_data", "tf_data_encoded")
    subjects = {name: ("rlds_input", "measure_subject", name, unit) for name in names}
    return Benchmark(unit, ("rlds_input", "write_data"), subjects, rounds=rounds)


def _create_many_episodes_benchmark(writer: str, peer: str, episode_count: int) -> Benchmark:
    subjects = {
        name: ("many_episodes", "measure_subject", function_name)
        for name, function_name in {"t2r": "read_t2r", "pyarrow": peer}.items()
    }
    return Benchmark("seconds", ("many_episodes", writer, episode_count), subjects, rounds=3)


def _create_prediction_benchmark(task: str, batch_size: int) -> Benchmark:
    jobs = {name: ("predict_t2r", f"predict_{name}") for name in ("t2r", "saved_model", "litert")}
    if task == "pose":
        jobs["onnxruntime"] = ("predict_onnxruntime", "predict")
    quantiles = {"": 0.5, "_p99": 0.99} if batch_size == 1 else {"": 0.5}
    subjects = {
        name + suffix: (*job, task, batch_size, quantile)
        for suffix, quantile in quantiles.items()
        for name, job in jobs.items()
    }
    p99_peers = [name for name in subjects if name.endswith("_p99") and name != "t2r_p99"]
    pairs = {name: ("t2r_p99", name) for name in p99_peers}
    return Benchmark("microseconds", ("predict_t2r", "write_export", task), subjects, pairs, 7)


def _create_cold_start_benchmark(metric: str) -> Benchmark:
    jobs = {
        n: ("predict_t2r", "measure_cold_start", n == "t2r", metric)
        for n in ("t2r", "import_tensorflow")
    }
    return Benchmark(metric, ("predict_t2r", "write_export", "pose"), jobs, rounds=3)


def _create_device_benchmark(task_name: str, platform: str, device_count: int = 1) -> Benchmark:
    is_gpu = platform == "gpu"
    t2r_job = ("devices.train_t2r", "train", task_name, platform, device_count)
    jobs = {
        "t2r": t2r_job,
        "flax": ("devices.train_flax", "train", task_name, platform, device_count),
    }
    if is_gpu:
        torch_job = ("devices.train_torch", "train", task_name, platform)
        jobs |= {
            "t2r_host_input": (*t2r_job, True),
            "torch": torch_job,
            "torch_compiled": (*torch_job, True),
        }
    return Benchmark(
        "steps/s",
        ("devices.train_t2r", "prepare_task", task_name, platform),
        jobs,
        {"host_input_over_resident": ("t2r_host_input", "t2r")} if is_gpu else None,
        rounds=7,
        requires_gpu=is_gpu,
        concurrent_warmup=is_gpu,
        skips_failures=True,
        # By default, each JAX process allocates 75% of the GPU's memory.
        environment={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    )


BENCHMARKS = {
    "train_mlp": _create_training_benchmark("mlp", jax=("train_jax", "train")),
    "train_pose": _create_training_benchmark(
        "pose",
        {"keras_tuned_same_layers": ("t2r_stock_layers", "keras_tuned")},
        t2r_stock_layers=("train_t2r", "train", "pose", {}, True),
    ),
    "train_wide_conv": _create_training_benchmark(
        "wide_conv",
        {
            "torch_bfloat16": ("t2r_bfloat16", "torch_bfloat16"),
            "bfloat16_over_float32": ("t2r_bfloat16", "t2r"),
        },
        t2r_bfloat16=("train_t2r", "train", "wide_conv", {"precision": "bfloat16"}),
        torch_bfloat16=("train_torch", "train", "wide_conv", True),
    ),
    "input_camera": _create_camera_benchmark(472),
    "input_camera_small": _create_camera_benchmark(96),
    "read_csv_logs": _create_many_episodes_benchmark("write_csv_logs", "read_csv_pyarrow", 5000),
    "read_lerobot": _create_many_episodes_benchmark("write_lerobot", "read_lerobot_pyarrow", 8000),
    "input_vectors": Benchmark(
        "records/s",
        ("input_pipelines", "write_vectors"),
        {name: ("input_pipelines", f"read_vectors_{name}") for name in ("t2r", "tf_data")},
    ),
    "input_windows": Benchmark(
        "windows/s",
        ("episode_input", "require_dataset", "pusht"),
        {name: ("episode_input", f"read_windows_{name}") for name in ("t2r", "tf_data")},
        rounds=9,
    ),
    "input_video": Benchmark(
        "windows/s",
        ("episode_input", "require_dataset", "lerobot_v2"),
        {
            "t2r": ("episode_input", "read_video_t2r"),
            "t2r_streamed": ("episode_input", "read_video_t2r", 2**28),
            "seek": ("episode_input", "read_video_seek"),
        },
        {"seek_when_streamed": ("t2r_streamed", "seek")},
        rounds=5,
    ),
    "input_rlds": _create_rlds_benchmark("windows/s", rounds=9),
    "input_rlds_memory": _create_rlds_benchmark("peak MiB", rounds=1),
    "input_memory": Benchmark(
        "peak MiB",
        ("end_to_end", "write_two_sizes"),
        {
            "t2r": ("end_to_end", "measure_peak_memory", 10),
            "tenth_of_input": ("end_to_end", "measure_peak_memory", 1),
        },
        rounds=1,
    ),
    "startup": Benchmark(
        "seconds",
        ("train_data", "write_data", "pose"),
        {
            "t2r": ("end_to_end", "measure_first_step", False),
            "t2r_with_recording": ("end_to_end", "measure_first_step", True),
            "import_tensorflow": ("end_to_end", "measure_tensorflow_import"),
        },
        rounds=5,
    ),
    **{
        f"overhead_{task}": Benchmark(
            "% of a run",
            ("train_data", "write_data", task),
            {
                "t2r": ("end_to_end", "measure_overhead", task, steps, False),
                "t2r_exporting": ("end_to_end", "measure_overhead", task, steps, True),
            },
            rounds=1,
        )
        for task, steps in {"mlp": 100_000, "pose": 2000}.items()
    },
    **{f"predict_{task}": _create_prediction_benchmark(task, 1) for task in ("mlp", "pose")},
    **{f"predict_{task}_256": _create_prediction_benchmark(task, 256) for task in ("mlp", "pose")},
    "predict_cold": _create_cold_start_benchmark("seconds"),
    "predict_cold_memory": _create_cold_start_benchmark("peak MiB"),
    "batch_predict": Benchmark(
        "rows/s",
        ("batch_predict", "write_data"),
        {name: ("batch_predict", f"run_{name}", "rows/s") for name in ("t2r", "python_loop")},
        rounds=3,
    ),
    "batch_predict_memory": Benchmark(
        "peak MiB",
        ("batch_predict", "write_data"),
        {
            "t2r": ("batch_predict", "run_t2r", "peak MiB"),
            "tenth_of_input": ("batch_predict", "run_t2r", "peak MiB", 100_000),
        },
        rounds=1,
    ),
    "maml": Benchmark(
        "steps/s",
        ("maml_task", "prepare_task"),
        {
            "t2r": ("maml_t2r", "train"),
            "map_fn": ("maml_tensorflow", "train"),
            "map_fn_xla": ("maml_tensorflow", "train", True),
            "torch": ("maml_torch", "train"),
            "torch_compiled": ("maml_torch", "train", True),  # It needs a C++ compiler.
        },
        rounds=9,
    ),
    "train_bucketed": Benchmark(
        "frames/s",
        ("train_sequences", "write_data"),
        {
            "t2r": ("train_sequences", "train_t2r"),
            "padded": ("train_sequences", "train_keras", False, True),
            "keras_buckets": ("train_sequences", "train_keras", True, False),
        },
        rounds=7,
    ),
    "cem": Benchmark(
        "microseconds",
        ("q_learning", "write_export"),
        {name: ("q_learning", f"run_cem_{name}") for name in ("t2r", "numpy_loop")},
        rounds=7,
    ),
    "replay": Benchmark(
        "microseconds",
        ("q_learning", "prepare_replay"),
        {
            "t2r": ("q_learning", "sample_replay"),
            "t2r_eight_batches": ("q_learning", "sample_replay", 8),
            "qtopt_step": ("q_learning", "run_qtopt_steps"),
            "qtopt_step_64_samples": (
                "q_learning",
                "run_qtopt_steps",
                "target/CrossEntropyMethod.samples = 64",
            ),
        },
        rounds=7,
    ),
    "train_replicas": _create_replica_benchmark("mlp"),
    "train_replicas_pose": _create_replica_benchmark("pose"),
    **{f"xla_choice_{task}": _create_xla_benchmark(task) for task in ("mlp", "pose", "wide_conv")},
    **{
        f"{prefix}_{task}": _create_device_benchmark(task, "cpu", device_count)
        for prefix, device_count in {"jax_cpu": 1, "jax_cpu2": 2}.items()
        for task in ("mlp", "resnet18", "transformer")
    },
    **{
        f"gpu_{task}": _create_device_benchmark(task, "gpu")
        for task in ("mlp", "resnet18", "transformer", "pose")
    },
}
