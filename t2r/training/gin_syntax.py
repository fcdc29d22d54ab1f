"""Parses and compares gin configs as text, without applying their bindings."""

import dataclasses
from typing import Any, TextIO, override

from gin import config_parser


@dataclasses.dataclass(frozen=True, repr=False)
class Reference:
    """An unresolved `@scope/name`, `@scope/name()` or `%name` in a gin value."""

    name: str
    is_macro: bool
    is_called: bool = False

    def __repr__(self) -> str:
        prefix = "%" if self.is_macro else "@"
        return f"{prefix}{self.name}()" if self.is_called else f"{prefix}{self.name}"


class _ReferenceDelegate(config_parser.ParserDelegate):
    @override
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, is_macro=False, is_called=evaluate)

    @override
    def macro(self, macro_name: str) -> Reference:
        return Reference(macro_name, is_macro=True)


def parse_statements(config: str | TextIO) -> list[Any]:
    """Returns gin's binding, import and include statements for `config`, in order."""
    return list(config_parser.ConfigParser(config, _ReferenceDelegate()))


def get_binding_name(binding: config_parser.BindingStatement) -> str:
    """Returns the left-hand side of a binding, such as `scope/Adam.learning_rate`."""
    selector = f"{binding.scope}/{binding.selector}".lstrip("/")
    return f"{selector}.{binding.arg_name}".rstrip(".")


def diff_configs(old_config: str, new_config: str) -> list[str]:
    """Returns a line `name: old -> new` for each binding that differs between two configs."""
    old_values, new_values = _parse_bindings(old_config), _parse_bindings(new_config)
    return [
        f"{name}: {old_values.get(name, 'unset')} -> {new_values.get(name, 'unset')}"
        for name in sorted(old_values.keys() | new_values.keys())
        if old_values.get(name) != new_values.get(name)
    ]


def merge_missing_bindings(config: str, other_config: str) -> str:
    """Returns `config`, followed by the bindings that only `other_config` has."""
    values, other_values = _parse_bindings(config), _parse_bindings(other_config)
    lines = [f"{name} = {value}" for name, value in other_values.items() if name not in values]
    if not lines:
        return config
    return "\n".join([config, "# Bindings that were not used before training:", *lines, ""])


def _parse_bindings(config: str) -> dict[str, str]:
    return {
        get_binding_name(statement): repr(statement.value)
        for statement in parse_statements(config)
        if isinstance(statement, config_parser.BindingStatement)
    }
