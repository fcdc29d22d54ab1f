"""Compares documented signatures and attributes with those of the installed objects."""

import ast
import dataclasses
import functools
import importlib
import inspect
import pkgutil
import textwrap
import tomllib
import typing
from inspect import Parameter
from pathlib import Path

import gin

TEST_DIRECTORY = Path(__file__).resolve().parent
POSITIONAL_KINDS = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
KEYWORD_KINDS = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def read_toml(path):
    return tomllib.loads(path.read_text(encoding="utf-8"))


API = read_toml(TEST_DIRECTORY / "documented_names.toml")


def resolve_path(path):
    """Imports `path`. An instance attribute resolves to the class in its annotation."""
    parent_path, _, name = path.rpartition(".")
    if parent_path in API:
        return typing.get_type_hints(resolve_path(parent_path))[name]
    return getattr(importlib.import_module(parent_path), name)


def evaluate_expression(node):
    """Returns the value of a literal or of a dotted import path."""
    if isinstance(node, ast.Attribute):
        return pkgutil.resolve_name(ast.unparse(node))
    return ast.literal_eval(node)


def matches_value(actual, expected):
    if inspect.isclass(expected):  # gin registers a subclass of each Keras optimizer.
        return (
            inspect.isclass(actual)
            and issubclass(actual, expected)
            and actual.__name__ == expected.__name__
        )
    return actual == expected and isinstance(actual, bool) == isinstance(expected, bool)


def parse_signature(text):
    """Returns the positional names, and each parameter's default as an AST node or None."""
    arguments = ast.parse(f"def function{text}: pass").body[0].args
    positional_names = [argument.arg for argument in arguments.args]
    names = positional_names + [argument.arg for argument in arguments.kwonlyargs]
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    return positional_names, dict(zip(names, defaults + arguments.kw_defaults, strict=True))


def parse_source(function):
    return ast.parse(textwrap.dedent(inspect.getsource(function)))


def list_constructors(cls):
    """Returns the Python `__init__` functions of `cls`, in method resolution order."""
    constructors = [
        inspect.unwrap(vars(c)["__init__"]) for c in cls.__mro__ if "__init__" in vars(c)
    ]
    # gin copies an inherited constructor into the class that it decorates.
    return list(dict.fromkeys(filter(inspect.isfunction, constructors)))


def list_parameters(function):
    """Returns the parameters of a function, or of the first constructor of a class."""
    if inspect.isclass(function):
        constructors = list_constructors(function)
        return list_parameters(constructors[0]) if constructors else []
    parameters = inspect.signature(function).parameters.values()
    return [parameter for parameter in parameters if parameter.name != "self"]


def find_keywords(target, kwargs_receiver=None):
    """Returns the keyword parameters of a class or function by name, following `**kwargs`."""
    functions = list_constructors(target) if inspect.isclass(target) else [target]
    keywords = collect_keywords(functions)
    if kwargs_receiver and any(p.kind is Parameter.VAR_KEYWORD for p in list_parameters(target)):
        return find_keywords(resolve_path(kwargs_receiver)) | keywords
    return keywords


def collect_keywords(functions):
    """Returns the keywords of `functions[0]`, whose `super().__init__` is `functions[1]`.

    `**kwargs` contributes only the keywords of the callees that the source passes it to, without
    those that the call itself supplies. Reading the source keeps private callees out of the tables.
    """
    if not functions:
        return {}
    function = inspect.unwrap(functions[0])
    parameters = list_parameters(function)
    keywords = {p.name: p for p in parameters if p.kind in KEYWORD_KINDS}
    if not parameters or parameters[-1].kind is not Parameter.VAR_KEYWORD:
        return keywords
    for call in find_forwarding_calls(function, parameters[-1].name):
        callee, positional_arguments = call.func, call.args
        if ast.unparse(callee) in ("functools.partial", "partial"):
            callee, *positional_arguments = positional_arguments
        if ast.unparse(callee) == "super().__init__":
            forwarded = collect_keywords(functions[1:])
        elif receiver := resolve_callee(function, ast.unparse(callee)):
            forwarded = find_keywords(receiver)
        else:
            continue
        supplied_names = {*list(forwarded)[: len(positional_arguments)]}
        supplied_names |= {keyword.arg for keyword in call.keywords}
        for name, parameter in forwarded.items():
            if name not in supplied_names:
                keywords.setdefault(name, parameter)
    return keywords


def find_forwarding_calls(function, kwargs_name):
    """Returns the calls in `function` that have `kwargs_name` in a `**` argument."""
    return [
        call
        for call in ast.walk(parse_source(function))
        if isinstance(call, ast.Call)
        and any(
            isinstance(node, ast.Name) and node.id == kwargs_name
            for keyword in call.keywords
            if keyword.arg is None
            for node in ast.walk(keyword.value)
        )
    ]


def resolve_callee(function, dotted_name):
    """Returns `dotted_name` from the globals or local `from` imports of `function`, or None."""
    namespace = dict(function.__globals__)
    for node in ast.walk(parse_source(function)):
        if isinstance(node, ast.ImportFrom):
            module = importlib.import_module(
                "." * node.level + node.module, namespace["__package__"]
            )
            namespace |= {a.asname or a.name: getattr(module, a.name) for a in node.names}
    root_name, *attribute_names = dotted_name.split(".")
    if root_name not in namespace:
        return None
    return functools.reduce(getattr, attribute_names, namespace[root_name])


def find_signature_errors(target, signature_text, kwargs_receiver=None):
    """Returns a message for each difference that would break a call with `signature_text`."""
    expected_positional_names, expected_defaults = parse_signature(signature_text)
    parameters = list_parameters(target)
    positional = [parameter for parameter in parameters if parameter.kind in POSITIONAL_KINDS]
    keywords = find_keywords(target, kwargs_receiver)
    errors, matched_names = [], set()
    for index, (name, default_node) in enumerate(expected_defaults.items()):
        is_unnamed = name.startswith("_")
        parameter = keywords.get(name)
        if name in expected_positional_names:
            if index >= len(positional) or not (is_unnamed or positional[index].name == name):
                errors.append(f"{name} is not the positional parameter at index {index}")
                continue
            if is_unnamed:
                parameter = positional[index]
        if parameter is None:
            errors.append(f"{name} is not accepted as a keyword")
            continue
        matched_names.add(parameter.name)
        if default_node is None:
            continue
        expected = evaluate_expression(default_node)
        if expected is ...:
            if is_required(parameter):
                errors.append(f"{name} is no longer optional")
        elif not matches_value(parameter.default, expected):
            errors.append(f"{name} has the default {parameter.default!r}, expected {expected!r}")
    return errors + [
        f"{parameter.name} is required, but not documented"
        for parameter in parameters
        if is_required(parameter) and parameter.name not in matched_names
    ]


def is_required(parameter):
    is_variadic = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    has_no_default = parameter.default is Parameter.empty or parameter.default is gin.REQUIRED
    return has_no_default and not is_variadic


def has_attribute(cls, name):
    """Returns whether `name` is a class attribute, a dataclass field or assigned on `self`."""
    if hasattr(cls, name):
        return True
    if dataclasses.is_dataclass(cls) and name in {field.name for field in dataclasses.fields(cls)}:
        return True
    # An annotation without a value creates no attribute, so only assignments in methods count.
    return any(
        isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node) == f"self.{name}"
        for base in cls.__mro__
        if base.__module__.startswith("t2r.")
        for node in ast.walk(parse_source(base))
    )
