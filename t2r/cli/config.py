"""Loads gin files and bindings, and provides the arguments of `train_eval_model`."""

import contextlib
import copy
import inspect
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gin
import keras
from gin import config_parser

import t2r
import t2r.layers
import t2r.preprocessors.image_steps
import t2r.reference
from t2r.cli.bindings import Binding, reject_undefined_macros, reject_unused_bindings
from t2r.errors import T2RError, format_suggestion
from t2r.training import find_devices, train_eval_model
from t2r.training.gin_syntax import parse_statements
from t2r.training.run_directory import LAUNCH_FILE, LaunchConfig

_PACKAGE_ROOT = Path(t2r.__file__).parent
# `configs/` is inside the package when installed, and next to it in a checkout.
_CONFIGS_PARENT = _PACKAGE_ROOT if (_PACKAGE_ROOT / "configs").is_dir() else _PACKAGE_ROOT.parent
_BINDINGS_FLAG = "--gin_bindings"


class Config:
    """The gin configuration of one command. The constructor applies it to gin's global state.

    Args:
        files: Paths of gin files. Each entry may be a comma-separated list.
        bindings: Gin statements, which override the files.
        model_dir: If set, the value of `%MODEL_DIR` and of `train_eval_model.model_dir`.
        launch: The stored launch settings of the run in `model_dir`, used instead of `files`.
    """

    def __init__(
        self,
        files: Sequence[str],
        bindings: Sequence[str],
        model_dir: str | None,
        launch: LaunchConfig | None = None,
    ) -> None:
        self._bindings: list[Binding] = []
        self._fragments: list[io.StringIO] = []
        sys.path.append(str(Path.cwd()))
        paths = [path.strip() for group in files for path in group.split(",") if path.strip()]
        if not paths and not bindings and not launch:
            raise T2RError("Pass a config, such as --gin_configs=configs/pose_regression.gin.")
        for path in paths:
            self._add_file(path, Path(), ())
        if launch:
            sys.path[:0] = launch.import_paths
            self._add_text(launch.gin_config, Path(model_dir or "", LAUNCH_FILE), ())
        for binding in bindings:
            self._add_text(binding, None, ())
        with _convert_syntax_errors():
            for fragment in self._fragments:
                gin.parse_config(fragment)
        if model_dir:
            gin.parse_config(f"MODEL_DIR = {model_dir!r}\ntrain_eval_model.model_dir = %MODEL_DIR")
        reject_undefined_macros(self._bindings, ["MODEL_DIR"] if model_dir else [])

    def get_trainer_argument(self, name: str) -> Any:
        """Returns an argument of `train_eval_model`, with its references evaluated.

        Raises:
            T2RError: The argument is required and not bound.
        """
        bound_values = gin.get_bindings(train_eval_model, resolve_references=False)
        if name in bound_values:
            return copy.deepcopy(bound_values[name])  # gin evaluates references on deep copy.
        default = inspect.signature(train_eval_model).parameters[name].default
        if default is gin.REQUIRED:
            hint = ", or pass --model_dir" if name == "model_dir" else ""
            raise T2RError(f"Bind train_eval_model.{name} in the config{hint}.")
        return default

    def get_trainer_arguments(self, function: Callable[..., object]) -> dict[str, Any]:
        """Returns the arguments of `train_eval_model` that `function` also accepts, by name."""
        trainer_names = inspect.signature(train_eval_model).parameters.keys() - {"on_ready"}
        names = [name for name in inspect.signature(function).parameters if name in trainer_names]
        return {name: self.get_trainer_argument(name) for name in names}

    @contextlib.contextmanager
    def prepare_process(self) -> Iterator[None]:
        """Initializes devices and seeds, which must happen before gin builds the model."""
        names = ("device_type", "num_replicas", "tpu", "executor")
        devices = find_devices(*map(self.get_trainer_argument, names))
        if (seed := self.get_trainer_argument("seed")) is not None:
            keras.utils.set_random_seed(seed)
        with devices.skip_shutdown_on_error(Exception):  # All hosts stop together on a signal.
            yield

    def reject_unused_bindings(self) -> None:
        """Raises a T2RError if a binding affects nothing that has been built or referenced."""
        reject_unused_bindings(self._bindings)

    def _add_file(self, name: str, directory: Path, include_stack: tuple[Path, ...]) -> None:
        path = _find_config_file(name, directory)
        if path.resolve() in include_stack:
            raise T2RError(f"{path} includes itself.")
        sys.path.insert(0, str(path.parent.resolve()))  # For the modules that the file imports.
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise T2RError(f"{path} is not UTF-8 text. Save it as UTF-8. ({error})") from None
        self._add_text(text, path, (*include_stack, path.resolve()))

    def _add_text(self, text: str, path: Path | None, include_stack: tuple[Path, ...]) -> None:
        """Records the bindings of `text`, and splits it into fragments around its includes."""
        source = str(path or _BINDINGS_FLAG)
        with _convert_syntax_errors():
            statements = parse_statements(_create_named_stream(text, source))
        lines = text.split("\n")

        def add_fragment(start: int, stop: int) -> None:
            padding = "\n" * start  # It preserves the line numbers in gin's errors.
            fragment = padding + "\n".join(lines[start:stop])
            self._fragments.append(_create_named_stream(fragment, source))

        fragment_start = 0
        for statement in statements:
            line_number = statement.location.line_num
            if isinstance(statement, config_parser.BindingStatement):
                location = f"{path}:{line_number}" if path else source
                self._bindings.append(Binding(statement, location))
            elif isinstance(statement, config_parser.IncludeStatement):
                add_fragment(fragment_start, line_number - 1)
                self._add_file(statement.filename, path.parent if path else Path(), include_stack)
                fragment_start = line_number
        add_fragment(fragment_start, len(lines))


def _find_config_file(name: str, directory: Path) -> Path:
    """Searches `directory`, then the working directory, and then the shipped configs."""
    for parent in (directory, Path(), _CONFIGS_PARENT):
        if (path := parent / Path(name).expanduser()).is_file():
            return path
    candidates = [str(path) for path in Path(name).parent.glob("*.gin")]
    candidates += [f"configs/{path.name}" for path in sorted(_CONFIGS_PARENT.glob("configs/*.gin"))]
    suggestion = format_suggestion(name, dict.fromkeys(candidates))
    raise T2RError(f"There is no config {name}. {suggestion}")


def _create_named_stream(text: str, name: str) -> io.StringIO:
    """gin reads the file name in its errors from the stream's `name`."""
    stream = io.StringIO(text)
    stream.name = name
    return stream


@contextlib.contextmanager
def _convert_syntax_errors() -> Iterator[None]:
    """Converts syntax errors in gin text, but not in imported Python modules, to T2RError."""
    try:
        yield
    except SyntaxError as error:
        if str(error.filename).endswith(".py"):
            raise
        message = f"{error.filename}, line {error.lineno}: {error.msg}"
        if error.filename == _BINDINGS_FLAG:
            message += " A string value needs quotes, as in DATA='\"path\"'."
        raise T2RError(f"{message}\n  {(error.text or '').strip()}") from error
