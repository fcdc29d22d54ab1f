"""Builds the JAX program that runs a LoweredStep on a device mesh."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from t2r.jax_runtime.programs import LoweredStep
from t2r.jax_runtime.sharding import Layout
from t2r.jax_runtime.stablehlo import Arrays, call_lowered

_WEIGHT_PREFIXES = ("model/", "average/")


def lower_program(
    step: LoweredStep, layout: Layout, scan_length: int | None, platform: str | None = None
) -> jax.stages.Lowered:
    """Returns a program from (state, batch) to (state, outputs), which donates the state.

    Args:
        step: The computation on one global batch.
        layout: The devices and shardings.
        scan_length: The number of steps, whose batches and outputs are stacked along a first axis.
            None means one batch that is padded to a multiple of the device count.
        platform: The platform to lower for, if it is not that of the devices.
    """
    mesh = layout.mesh
    multi_device_mesh = mesh if mesh.size > 1 else None
    row_count = step.batch_specs[0].shape[0]
    batch_sharding = layout.shard_axis(1 if scan_length else 0)
    state_shardings = [layout.get_state_sharding(spec.shape) for spec in step.state_specs.values()]

    def run_step(state: Arrays, batch: Arrays) -> tuple[Arrays, jax.Array]:
        if layout.shards_state:  # Otherwise XLA may gather activations instead of weights.
            state = [
                jax.lax.with_sharding_constraint(array, layout.replicated_sharding)
                if key.startswith(_WEIGHT_PREFIXES)
                else array
                for key, array in zip(step.state_keys, state, strict=True)
            ]
        *state, outputs = call_lowered(step.function, [*state, *batch], multi_device_mesh)
        return state, outputs

    def run_program(state: Arrays, batch: Arrays) -> tuple[Arrays, jax.Array]:
        if scan_length == 1:  # See `choose_scan_length` for why this is not a loop.
            state, outputs = run_step(state, [array[0] for array in batch])
            return state, outputs[None]
        if scan_length:
            return jax.lax.scan(run_step, state, batch)
        rows = [array[:row_count] for array in batch]
        return run_step(state, jax.lax.with_sharding_constraint(rows, batch_sharding))

    padded_row_count = row_count + -row_count % mesh.size
    leading_shape = (scan_length, row_count) if scan_length else (padded_row_count,)
    batch_specs = [
        jax.ShapeDtypeStruct((*leading_shape, *shape[1:]), dtype)
        for shape, dtype in step.batch_specs
    ]
    program = jax.jit(
        run_program,
        in_shardings=(state_shardings, batch_sharding),
        out_shardings=(state_shardings, layout.replicated_sharding),
        donate_argnums=0,
    )
    with jax.enable_x64():
        state_specs = [jax.ShapeDtypeStruct(*spec) for spec in step.state_specs.values()]
        traced_program = program.trace(state_specs, batch_specs)
        return traced_program.lower(lowering_platforms=(platform,) if platform else None)


@contextlib.contextmanager
def use_compilation_cache(directory: Path | None) -> Iterator[None]:
    """Caches executables in `directory`, unless the user has configured JAX's cache."""
    if directory is None or jax.config.values["jax_compilation_cache_dir"]:
        yield
        return
    options = {
        "jax_compilation_cache_dir": str(directory),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_enable_xla_caches": "none",  # Their paths would change the key.
    }
    previous_options = {name: jax.config.values[name] for name in options}
    try:
        _configure_cache(options)
        yield
    finally:
        _configure_cache(previous_options)


def _configure_cache(options: dict[str, object]) -> None:
    for name, value in options.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
