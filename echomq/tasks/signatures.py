"""What a callable takes and returns, read through partials, methods and decorators.

A decorator may supply arguments or add its own, so the wrapped function's signature is binding only
if the wrapper's source shows how it passes its arguments on. Otherwise it is a guess, which is used
to find an argument's name and hint, and never to refuse a call.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from inspect import BoundArguments, Parameter, Signature
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from echomq.tasks.codec.hints import closure_of, hints_of

_ANYTHING = inspect.signature(lambda *args, **kwargs: None)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_TRANSPARENT = (staticmethod, type(functools.cache(len)))
_DECLARED = "_echomq_parameters"

BY_KEYWORD = "a decorator hides which parameter each argument is for: pass them by keyword"


class Parameters(NamedTuple):
    """A call that does not fit `signature` is sure to fail. `guess` is a wrapped function's."""

    signature: Signature
    guess: Signature | None = None

    def readings(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[BoundArguments]:
        """The ways in which a call's arguments may reach the parameters. Mostly there is one."""
        own = self.signature.bind(*args, **kwargs)
        if self.guess is None:
            return [own]
        guess = _accepting(self.guess, kwargs)
        with contextlib.suppress(TypeError):
            return [guess.bind(*args, **kwargs)]
        found, parameters = [], [*guess.parameters.values()]
        for supplied in range(len(parameters) if args else 1):
            with contextlib.suppress(TypeError):
                found.append(Signature(parameters[supplied:]).bind_partial(*args, **kwargs))
            if not _is_required(parameters[supplied]):
                break
        return found or [own]

    def names(self) -> list[str]:
        """Of all the parameters that a reading may have."""
        if self.guess is None:
            return [*self.signature.parameters]
        return [*dict.fromkeys([*self.guess.parameters, *_named(self.signature)])]


def _is_required(parameter: Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind not in _VARIADIC


def _named(signature: Signature) -> list[str]:
    return [name for name, each in signature.parameters.items() if each.kind not in _VARIADIC]


def _accepting(signature: Signature, keywords: Iterable[str]) -> Signature:
    """With a parameter for each keyword that it lacks, which a decorator may take for itself."""
    parameters = [*signature.parameters.values()]
    if parameters and parameters[-1].kind is Parameter.VAR_KEYWORD:
        return signature
    with contextlib.suppress(ValueError):  # A keyword is not an identifier.
        more = (name for name in keywords if name not in signature.parameters)
        return Signature([*parameters, *(Parameter(name, Parameter.KEYWORD_ONLY) for name in more)])
    return signature


def _inner(function: Any) -> Any:
    """What a callable calls in its turn, or None."""
    if type(function) is MethodType:
        return function.__func__
    if issubclass(type(function), functools.partial):
        return function.func
    if isinstance(function, type):
        return None
    if hasattr(function, "__wrapped__"):
        return function.__wrapped__
    return function.__call__ if callable(function) and _has_call_method(function) else None


def _has_call_method(function: Any) -> bool:
    return isinstance(inspect.getattr_static(type(function), "__call__"), FunctionType)


def layers(function: Any) -> Iterator[Any]:
    """A callable and those that it wraps, from the outside in."""
    for _ in range(100):  # A proxy may answer to `__wrapped__` without end.
        yield function
        if (function := _inner(function)) is None:
            return


def is_async(function: Any) -> bool:
    """Whether calling it only makes a coroutine. A plain wrapper may do more, so it does not."""
    for layer in layers(function):
        if inspect.iscoroutinefunction(layer):
            return True
        if type(layer) is FunctionType:
            break
        if hasattr(layer, "__wrapped__") and not isinstance(
            layer, functools.partial | staticmethod
        ):
            return _has_call_method(layer) and is_async(layer.__call__)
    return False


def wraps_async(function: Any) -> bool:
    """Whether it is async, or has an async function inside."""
    return any(map(inspect.iscoroutinefunction, layers(function)))


def hints_for(function: Any) -> dict[str, Any]:
    """The hints of a callable's parameters, and of its "return"."""
    hints: dict[str, Any] = {}
    for layer in layers(function):
        if isinstance(layer, type):
            fields = hints_of(layer) | hints_for(inspect.getattr_static(layer, "__init__"))
            hints = fields | {"return": layer} | hints
        elif type(layer) is FunctionType and not hasattr(layer, "__wrapped__"):
            hints = hints_of(layer) | hints
    return hints


def declare_parameters(function: Any, parameters: Parameters) -> None:
    """Make a function that takes `*args, **kwargs` stand for another, without its hints."""
    setattr(function, _DECLARED, parameters)


def parameters_of(function: Any) -> Parameters:
    """What a caller may pass to a callable."""
    inner = _inner(function)
    if inner is None:
        return getattr(function, _DECLARED, None) or Parameters(_own_signature(function))
    wrapped = parameters_of(inner)
    if type(function) is MethodType:
        return _given(wrapped, [None], {})
    if issubclass(type(function), functools.partial):
        return _given(wrapped, function.args, function.keywords)
    if type(function) in _TRANSPARENT:
        return wrapped
    stated = getattr(function, "__signature__", None)
    if isinstance(stated, Signature) and stated is not getattr(inner, "__signature__", None):
        return Parameters(stated)
    if not hasattr(function, "__wrapped__"):
        return wrapped
    if type(function) is not FunctionType:
        return Parameters(_ANYTHING, wrapped.guess or wrapped.signature)
    return _through_wrapper(function, wrapped)


def _own_signature(function: Any) -> Signature:
    options: dict[str, Any] = {"follow_wrapped": isinstance(function, type)}
    if sys.version_info >= (3, 14):
        import annotationlib

        options["annotation_format"] = annotationlib.Format.FORWARDREF
    try:
        return inspect.signature(function, **options)
    except (TypeError, ValueError):  # Many built-in functions have none.
        return _ANYTHING


def _given(parameters: Parameters, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Parameters:
    """What is left to pass after these arguments, as for `functools.partial`."""

    def rest(signature: Signature) -> Signature:
        def stub() -> None: ...

        stub.__signature__ = signature  # type: ignore[attr-defined]
        return _own_signature(functools.partial(stub, *args, **kwargs))

    return Parameters(rest(parameters.signature), parameters.guess and rest(parameters.guess))


def _through_wrapper(wrapper: Any, wrapped: Parameters) -> Parameters:
    code = wrapper.__code__
    bare = FunctionType(code, {}, None, wrapper.__defaults__, wrapper.__closure__)
    bare.__kwdefaults__ = wrapper.__kwdefaults__
    own, guess = _own_signature(bare), wrapped.guess or wrapped.signature
    if {*own.parameters} == {*_named(own)} <= {*guess.parameters}:
        return Parameters(own)
    callees = [name for name, value in closure_of(wrapper).items() if value is wrapper.__wrapped__]
    if not callees or not (supplied := _supplied(code, callees[0])):
        return Parameters(own, guess)
    count, keywords = supplied
    rest = _given(wrapped, [None] * count, dict.fromkeys(keywords))

    def joined(signature: Signature) -> Signature:
        passed = (each for each in signature.parameters.values() if each.name not in keywords)
        kept = (own.parameters[name] for name in _named(own))
        return Signature(sorted([*kept, *passed], key=lambda each: each.kind))

    with contextlib.suppress(ValueError):  # The two lists of parameters do not make one.
        result = Parameters(joined(rest.signature), rest.guess and joined(rest.guess))
        leading = code.co_varnames[: code.co_argcount]
        if {*leading} <= {*guess.parameters} or not count:
            return result
        return Parameters(result.signature, guess)  # The wrapper has its own names for them.
    return Parameters(own, guess)


@functools.cache
def _supplied(wrapper: CodeType, callee: str) -> tuple[int, tuple[str, ...]] | None:
    """How many arguments a wrapper puts before its `*args`, and which keywords it adds.

    None unless all that it does with `callee` is to call it so, with `*args` and `**kwargs` intact.
    """
    variadic = inspect.getargs(wrapper)
    try:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(wrapper))).body
    except (OSError, SyntaxError, ValueError):
        return None
    if getattr(definition, "name", None) != wrapper.co_name:
        return None
    shapes = set()
    for parent in (node for line in getattr(definition, "body", ()) for node in ast.walk(line)):
        if isinstance(parent, ast.arg) and parent.arg in (callee, *variadic[1:]):
            return None  # An inner function has a variable of the same name.
        for node in ast.iter_child_nodes(parent):
            if not isinstance(node, ast.Name) or node.id not in (callee, *variadic[1:]):
                continue
            if node.id == callee and isinstance(parent, ast.Call) and parent.func is node:
                shapes.add(_shape(parent, f"*{variadic.varargs}", f"**{variadic.varkw}"))
            elif not _only_reads(parent, node, callee, variadic.varargs):
                return None
    return shapes.pop() if len(shapes) == 1 else None


def _shape(call: ast.Call, args: str, kwargs: str) -> tuple[int, tuple[str, ...]] | None:
    starred = [ast.unparse(each) for each in call.args if isinstance(each, ast.Starred)]
    starred += [ast.unparse(each) for each in call.keywords if each.arg is None]
    if starred != [args, kwargs] or not isinstance(call.args[-1], ast.Starred):
        return None
    return len(call.args) - 1, tuple(each.arg for each in call.keywords if each.arg)


def _only_reads(parent: ast.AST, name: ast.Name, callee: str, args: str | None) -> bool:
    if name.id == args:  # A tuple cannot be changed.
        return isinstance(name.ctx, ast.Load)
    if name.id == callee:
        return isinstance(parent, ast.Attribute) and parent.attr in ("__name__", "__qualname__")
    is_unpacked = isinstance(parent, ast.keyword) and parent.arg is None
    return is_unpacked or isinstance(parent, ast.FormattedValue)


def class_of_method(function: Callable[..., Any], signature: Signature) -> str | None:
    """The qualified name of the class, for a method that has no instance yet."""
    owner = getattr(function, "__qualname__", "").rpartition(".")[0]
    is_method = next(iter(signature.parameters), None) in ("self", "cls")
    return owner if is_method and owner and not owner.endswith("<locals>") else None
