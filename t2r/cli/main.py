"""Parses the command line and runs a command. Parsing and help do not import TensorFlow."""

import argparse
import contextlib
import importlib
import json
import signal
import sys
from collections.abc import Sequence

from absl import app

from t2r.cli import console
from t2r.cli.command import CommandParser
from t2r.errors import format_suggestion
from t2r.version import __version__

# The modules of this package that define a COMMAND, in the order of the help.
_COMMAND_NAMES = "train eval export rollout collect check inspect stats convert predict transform"
COMMANDS = {
    name: importlib.import_module(f"t2r.cli.{name}").COMMAND for name in _COMMAND_NAMES.split()
}


def main() -> None:
    """Runs the command in `sys.argv`, and exits with its status."""
    arguments = parse_command_line(sys.argv[1:])
    # app.run initializes absl's logging and flags, which the user's modules may rely on.
    app.run(lambda _: run_command(arguments), sys.argv[:1])


def create_parsers() -> tuple[CommandParser, dict[str, CommandParser]]:
    """Returns the parser of `t2r`, and the subparser of each command by name."""
    parser = CommandParser(
        prog="t2r",
        usage="t2r COMMAND [flags]",
        epilog="`t2r COMMAND --help` lists the flags of a command.",
    )
    parser.add_argument("--version", action="version", version=f"t2r {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", prog="t2r")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            epilog=f"example:\n  {command.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        subparser.set_defaults(command=command)
        command.add_flags(subparser)
        subparser.add_boolean_flag("json", "Print only the result on stdout, as one JSON object.")
        subparser.add_boolean_flag("debug", "Show tracebacks and TensorFlow's log messages.")
    return parser, dict(subparsers.choices)


def parse_command_line(argv: Sequence[str]) -> argparse.Namespace:
    """Parses the arguments of `t2r`. Exits after printing help, the version or a usage error."""
    parser, subparsers = create_parsers()
    if "--version" in argv:
        parser.parse_args(["--version"])
    # Flags may precede the command's name.
    name = next((token for token in argv if token in COMMANDS), None)
    if not argv or argv[0] == "help" or {"-h", "--help", "--helpshort", "--helpfull"} & {*argv}:
        (subparsers[name] if name else parser).print_help()
        sys.exit(0 if argv else 2)
    if name is None:
        name = next((token for token in argv if not token.startswith("-")), "")
        parser.error(f"There is no command '{name}'. {format_suggestion(name, COMMANDS)}")
    index = argv.index(name)
    return subparsers[name].parse_command_arguments([*argv[:index], *argv[index + 1 :]])


def run_command(arguments: argparse.Namespace) -> int:
    """Runs a parsed command, prints its result, and returns the exit status."""
    command = arguments.command
    if "runner" in arguments:
        # SystemExit unwinds the stack, so that a terminated batch job removes its temporary files.
        signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    hides_output = (command.hides_native_output or arguments.beam_flags) and not arguments.debug
    with console.report_errors(arguments.debug):
        console.configure_logging(arguments.debug)
        if command.needs_tensorflow:
            console.import_tensorflow(arguments.debug)
        with (
            console.hide_native_output(bool(hides_output)),
            contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout),
        ):
            result = command.run(arguments)
        if not arguments.json:
            print(command.format_result(result))
        elif command.needs_tensorflow:
            from t2r.training.metrics_log import serialize_json

            print(serialize_json(result))
        else:
            print(json.dumps(result))
    return 0 if result.get("ok", True) else 1
