"""The result of `check_config`."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

from t2r.errors import T2RError


@dataclasses.dataclass
class Report:
    """The problems and properties of a config. The field names are keys of `t2r check --json`.

    Attributes:
        problems: A message for each error that would fail the run or silently change its result.
        specs: For each stage from the input data to the model outputs, the spec reprs by path.
        data: For each dataset name, the number of validated `records`, and of `bad` records.
        parameters: The number of trainable weights.
        bytes_per_step: The size of the largest preprocessed training batch, if the data is valid.
        steps: For each mode that the JAX executor would run, the `custom_calls`, `collectives`,
            `bytes_per_device` and `float64_ops` of the lowered step.
    """

    problems: list[str] = dataclasses.field(default_factory=list)
    specs: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    data: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    parameters: int = 0
    bytes_per_step: int | None = None
    steps: dict[str, dict[str, object]] = dataclasses.field(default_factory=dict)

    def add_problems(self, problems: Iterable[str]) -> None:
        """Appends the messages in `problems` that are not reported yet."""
        self.problems = list(dict.fromkeys([*self.problems, *problems]))

    @contextlib.contextmanager
    def collect_problems(self) -> Iterator[None]:
        """Records a T2RError of the block as a problem, so that the remaining checks still run."""
        try:
            yield
        except T2RError as error:
            self.add_problems([str(error)])
