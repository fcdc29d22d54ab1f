"""The declaration of a command, and the argument parser that commands add their flags to."""

import argparse
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, override

from t2r.cli import console
from t2r.errors import find_closest_name

_BOOLEAN_VALUES = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


@dataclasses.dataclass(frozen=True)
class Command:
    """A subcommand of `t2r`.

    `t2r --help` imports every command module, so such a module imports TensorFlow and other slow
    libraries only inside its functions.

    Attributes:
        name: The subcommand name on the command line.
        summary: One sentence for the help.
        example: A complete command line for the help.
        add_flags: Declares the command's flags and positional arguments.
        run: Takes the parsed arguments, and returns the object that `--json` prints. The exit
            status is 1 if its entry 'ok' is false.
        format_result: Converts that object to the text that is printed without `--json`.
        needs_tensorflow: Whether to import TensorFlow before `run`.
        hides_native_output: Whether to discard what native code writes to stderr during `run`.
    """

    name: str
    summary: str
    example: str
    add_flags: Callable[[CommandParser], None]
    run: Callable[[argparse.Namespace], Mapping[str, object]]
    format_result: Callable[[Mapping[str, Any]], str]
    needs_tensorflow: bool = True
    hides_native_output: bool = False


class CommandParser(argparse.ArgumentParser):
    """An argument parser that also accepts absl's forms of boolean flags."""

    def add_flag(
        self,
        name: str,
        metavar: str,
        help: str,
        parse_value: Callable[[str], object] = str,
        default: object = None,
        repeated: bool = False,
    ) -> None:
        """Adds the optional flag `--name`. The value of a `repeated` flag is a list."""
        if isinstance(default, str | int | float):
            help += f" Default: {default}."
        action = "append" if repeated else "store"
        default = [] if repeated else default
        self.add_argument(
            f"--{name}",
            action=action,
            type=parse_value,
            default=default,
            metavar=metavar,
            help=help,
        )

    def add_boolean_flag(self, name: str, help: str, default: bool = False) -> None:
        """Adds a flag with the forms `--name`, `--noname`, `--name=true` and `--name=false`."""
        self.add_argument(f"--{name}", action="store_true", default=default, help=help)
        self.add_argument(f"--no{name}", action="store_false", dest=name, help=argparse.SUPPRESS)

    def add_required_flag(self, name: str, metavar: str, help: str) -> None:
        """Adds a required flag whose value must not be empty."""
        self.add_argument(
            f"--{name}", required=True, type=_require_text, metavar=metavar, help=help
        )

    def parse_command_arguments(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parses `argv`, which excludes the command's name, or exits with a usage error.

        If `--runner` is set, the result's `beam_flags` has that flag and all unknown flags.
        """
        arguments, extra_arguments = self.parse_known_args(self._normalize_argv(argv))
        # argparse parses an unknown flag that contains a space as a positional argument, and
        # does not parse the positional arguments that follow a flag.
        extra_arguments = [*getattr(arguments, "paths", ()), *extra_arguments]
        unknown_flags = [token for token in extra_arguments if token.startswith("--")]
        paths = [token for token in extra_arguments if not token.startswith("--")]
        if "paths" in arguments:
            arguments.paths = paths
        elif paths:
            self.error(f"`{self.prog}` accepts no positional arguments, got: {' '.join(paths)}")
        runner = getattr(arguments, "runner", None)
        if unknown_flags and runner is None:
            name = unknown_flags[0].removeprefix("--").partition("=")[0]
            suggestion = find_closest_name(name, vars(arguments).keys() - {"command", "paths"})
            hint = f" Did you mean --{suggestion}?" if suggestion else ""
            self.error(f"`{self.prog}` does not accept --{name}.{hint}")
        arguments.beam_flags = [] if runner is None else [f"--runner={runner}", *unknown_flags]
        return arguments

    @override
    def error(self, message: str) -> NoReturn:
        console.exit_with_error(f"{message}\nSee `{self.prog} --help`.", status=2)

    def _normalize_argv(self, argv: Sequence[str]) -> list[str]:
        """Rewrites boolean flags as `--name` or `--noname`, and other flags as `--name=value`.

        Otherwise, argparse would parse the value of a Beam flag as a positional argument.
        """
        normalized_argv: list[str] = []
        for token in argv:
            name, _, value = token.removeprefix("--").partition("=")
            if not token.startswith("--") and self._expects_value(normalized_argv):
                normalized_argv[-1] += f"={token}"
            elif token.startswith("--") and self._is_boolean(name) and value:
                if value.lower() not in _BOOLEAN_VALUES:
                    self.error(f"--{name} must be true or false, got {value!r}.")
                prefix = "--" if _BOOLEAN_VALUES[value.lower()] else "--no"
                normalized_argv.append(prefix + name)
            else:
                normalized_argv.append(token)
        return normalized_argv

    def _expects_value(self, argv: list[str]) -> bool:
        """Returns whether the last element of `argv` is a non-boolean flag without a value."""
        if not argv or not re.fullmatch(r"--[^=]+", argv[-1]):
            return False
        name = argv[-1].removeprefix("--")
        return not (self._is_boolean(name) or self._is_boolean(name.removeprefix("no")))

    def _is_boolean(self, name: str) -> bool:
        return isinstance(self.get_default(name), bool)


def _require_text(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("the value must not be empty")
    return text
