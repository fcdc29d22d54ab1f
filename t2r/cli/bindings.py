"""Detects gin bindings that nothing uses, and macros that nothing defines."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import gin
from gin import config_parser

from t2r.errors import T2RError, find_closest_name, format_suggestion, raise_problems
from t2r.training.gin_syntax import Reference, get_binding_name
from t2r.training.run_directory import LAUNCH_FILE, OPERATIVE_CONFIG_FILE


class _Target(NamedTuple):
    """What a binding configures. For a macro, `scope` is its name and `configurable` is ''."""

    scope: str
    configurable: str


@dataclasses.dataclass(frozen=True)
class Binding:
    """A gin binding with its location, which is 'path:line' or '--gin_bindings'."""

    statement: config_parser.BindingStatement
    location: str

    @property
    def is_stored(self) -> bool:
        """Whether the binding is from a file that a run stored."""
        return Path(self.location.rpartition(":")[0]).name in (OPERATIVE_CONFIG_FILE, LAUNCH_FILE)

    @property
    def parameter(self) -> tuple[_Target, str]:
        """The target and the parameter name, which is '' for a macro."""
        name = f"{self.statement.scope}/{self.statement.selector}".lstrip("/")
        reference = Reference(name, is_macro=not self.statement.arg_name)
        return _resolve_target(reference), self.statement.arg_name


def reject_undefined_macros(bindings: Sequence[Binding], predefined_names: list[str]) -> None:
    """Raises a T2RError if a binding that is not overridden refers to a macro without a value."""
    macro_names = predefined_names + [
        get_binding_name(binding.statement)
        for binding in bindings
        if not binding.statement.arg_name
    ]
    for binding in {binding.parameter: binding for binding in bindings}.values():
        for reference in _find_references(binding.statement.value):
            name = reference.name
            if reference.is_macro and name not in macro_names and not _is_constant(name):
                suggestion = find_closest_name(name, macro_names)
                hint = f"Did you mean %{suggestion}?" if suggestion else f"Bind {name} = ..."
                raise T2RError(f"{binding.location}: the macro %{name} has no value. {hint}")


def reject_unused_bindings(bindings: Sequence[Binding]) -> None:
    """Raises a T2RError that lists each binding whose configurable, scope or macro is unused.

    A binding is accepted if its target was referenced by a value that a later binding overrides.
    """
    called_names = re.findall(r"(?m)^# Parameters for (.+):$", gin.operative_config_str())
    called_targets = {
        _resolve_target(Reference(name, is_macro=False))
        for name in ("train_eval_model", *called_names)
    }
    reference_ends = _find_reference_ends(bindings)
    problems = []
    for index, binding in enumerate(bindings):
        if binding.is_stored:
            continue  # Training checked it, and other commands use only a part of the config.
        target, _ = binding.parameter
        uncalled_targets = {
            candidate for candidate, end in reference_ends.items() if index < end
        } - called_targets
        used_scopes = [
            candidate.scope
            for candidate in called_targets | uncalled_targets
            if candidate.configurable == target.configurable
        ]
        if target.configurable and "" in used_scopes:
            # A configurable that this command never calls would propagate its scope to its callees.
            used_scopes += [candidate.scope for candidate in uncalled_targets if candidate.scope]
        if not any(_is_applied_in_scope(target, scope) for scope in used_scopes):
            name = get_binding_name(binding.statement)
            reason = _explain_unused_target(target, used_scopes)
            problems.append(f"{name} ({binding.location}): {reason}")
    raise_problems("Nothing uses these bindings", problems)


def _find_reference_ends(bindings: Sequence[Binding]) -> dict[_Target, int]:
    """Returns, for each referenced target, the index of the binding that overrides the reference.

    The index is `len(bindings)` if a reference is never overridden.
    """
    reference_ends: dict[_Target, int] = {}
    next_indices: dict[tuple[_Target, str], int] = {}
    for index, binding in reversed(list(enumerate(bindings))):
        end = next_indices.get(binding.parameter, len(bindings))
        next_indices[binding.parameter] = index
        for target in map(_resolve_target, _find_references(binding.statement.value)):
            reference_ends[target] = max(end, reference_ends.get(target, 0))
    return reference_ends


def _resolve_target(reference: Reference) -> _Target:
    if reference.is_macro:
        return _Target(reference.name, "")
    scope, _, selector = reference.name.rpartition("/")
    configurable = gin.get_configurable(selector)
    return _Target(scope, f"{configurable.__module__}.{configurable.__qualname__}")


def _is_applied_in_scope(target: _Target, scope: str) -> bool:
    """A configurable's binding also applies in nested scopes. A macro's name must be equal."""
    is_nested = not target.scope or scope.startswith(f"{target.scope}/")
    return scope == target.scope or (bool(target.configurable) and is_nested)


def _explain_unused_target(target: _Target, used_scopes: list[str]) -> str:
    scope_names = sorted(set(used_scopes) - {""})
    suggestion = format_suggestion(target.scope, scope_names)
    if not target.configurable:
        return f"no value refers to %{target.scope}. {suggestion}"
    short_name = target.configurable.rpartition(".")[2]
    if not used_scopes:
        return f"{short_name} is never built or called."
    reason = f"{short_name} is never used in the scope '{target.scope}'."
    return f"{reason} {suggestion}" if scope_names else reason


def _find_references(value: object) -> Iterator[Reference]:
    if isinstance(value, Reference):
        yield value
    elif isinstance(value, dict | list | tuple):
        for element in value.items() if isinstance(value, dict) else value:
            yield from _find_references(element)


def _is_constant(name: str) -> bool:
    try:
        gin.query_parameter(name)
    except ValueError:
        return False
    return True
