"""python -m benchmarks [NAME ...] [--json] [--rounds N] [--only A,B] [--sequential-warmup]"""

import argparse
import contextlib
import dataclasses
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.catalog import BENCHMARKS, Benchmark
from benchmarks.requirements import get_skip_reason, has_gpu
from benchmarks.subjects import SubjectError, SubjectProcess


def run_benchmark(benchmark: Benchmark, rounds: int | None, only: list[str] | None = None) -> dict:
    """Runs each subject once per round, one at a time. A speedup is the ratio of two medians."""
    jobs, skipped = {}, {}
    for name, job in benchmark.subjects.items():
        if only and name not in only:
            continue
        if reason := get_skip_reason(name, job[0], benchmark.requires_gpu):
            skipped[name] = reason
        else:
            jobs[name] = job
    metrics = {}
    if jobs:
        metrics, failures = _run_subjects(benchmark, jobs, rounds or benchmark.rounds)
        skipped |= failures
    medians = {name: statistics.median(values) for name, values in metrics.items()}
    speedup = {
        label: round(benchmark.compute_speedup(medians[t2r_subject], medians[peer]), 3)
        for label, (t2r_subject, peer) in benchmark.get_comparisons().items()
        if t2r_subject in medians and peer in medians
    }
    return {
        "speedup": speedup,
        "unit": benchmark.unit,
        "median": medians,
        "runs": metrics,
        "skipped": skipped,
    }


def _run_subjects(
    benchmark: Benchmark, jobs: dict[str, tuple], round_count: int
) -> tuple[dict[str, list[float]], dict[str, str]]:
    """Returns the metrics of each subject that completed, and the last error line of each other."""
    subjects: dict[str, SubjectProcess] = {}
    metrics: dict[str, list[float]] = {name: [] for name in jobs}
    failures: dict[str, str] = {}

    @contextlib.contextmanager
    def record_failure(name: str) -> Iterator[None]:
        try:
            yield
        except SubjectError as error:
            if not benchmark.skips_failures:
                raise
            print(f"{name} failed:\n{error}", file=sys.stderr)
            failures[name] = str(error).splitlines()[-1]
            metrics.pop(name, None)

    def wait_for_warmup(name: str) -> None:
        with record_failure(name):
            subjects[name].wait_for_warmup()

    with tempfile.TemporaryDirectory() as directory:
        with record_failure("prepare"):
            preparation = SubjectProcess(benchmark.prepare, directory, benchmark.environment)
            preparation.wait_for_warmup()
            preparation.close()
        for name, job in jobs.items():
            subjects[name] = SubjectProcess(job, directory, benchmark.environment)
            if not benchmark.concurrent_warmup:
                wait_for_warmup(name)
        if benchmark.concurrent_warmup:
            for name in subjects:
                wait_for_warmup(name)
        for _ in range(round_count):
            for name in list(metrics):
                with record_failure(name):
                    metrics[name].append(subjects[name].run_round())
        for subject in subjects.values():
            subject.close()
    return metrics, failures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--rounds", type=int, help="the number of timed rounds")
    parser.add_argument(
        "--only",
        type=lambda text: text.split(","),
        help="a comma-separated list of the subjects to run",
    )
    parser.add_argument(
        "--sequential-warmup",
        action="store_true",
        help="warm up GPU subjects one at a time, so that each autotunes on an idle GPU",
    )
    options = parser.parse_args()
    if unknown_names := set(options.names) - BENCHMARKS.keys():
        parser.error(f"Unknown benchmarks: {', '.join(unknown_names)}. See --help.")
    results = {}
    default_names = [name for name in BENCHMARKS if not BENCHMARKS[name].requires_gpu or has_gpu()]
    for name in options.names or default_names:
        benchmark = BENCHMARKS[name]
        if options.sequential_warmup:
            benchmark = dataclasses.replace(benchmark, concurrent_warmup=False)
        result = results[name] = run_benchmark(benchmark, options.rounds, options.only)
        lines = [f"{name} ({result['unit']})"]
        for subject, median in result["median"].items():
            low, high = min(result["runs"][subject]), max(result["runs"][subject])
            lines.append(f"  {subject:20}{median:12.5g}   ({low:.4g} to {high:.4g})")
        lines += [f"  against {peer}: {ratio:.2f}x" for peer, ratio in result["speedup"].items()]
        lines += [f"  skipped {name}: {reason}" for name, reason in result["skipped"].items()]
        print("\n".join(lines), file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
