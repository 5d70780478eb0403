"""A Griffe extension that decides what the API reference shows.

Griffe reads source code, which is not enough here: packages load their names lazily, and many ops
and methods are generated. The extension imports each public module and replaces Griffe's view of
it with the names in `__all__`, their run-time signatures and their docstrings. `tests/api` pins
the result.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import griffe
import numpy as np

import polytape as pt

PAGES = Path(__file__).parents[1] / "docs" / "reference"
# A module is public if it has a page.
MODULES = sorted(page.stem for page in PAGES.glob("polytape*.md"))

# Classes that users receive from functions, but cannot import. They appear on these pages.
_RETURNED = {
    "polytape": [
        "polytape._jit.function.Jit",
        "polytape._runtime.pool.MemoryUse",
        "polytape._tape.contents.State",
        "polytape._tape.origin.Origin",
        "polytape._profiling.ceilings.Ceilings",
        "polytape._profiling.kernels.Kernel",
        "polytape._profiling.kernels.Store",
        "polytape._profiling.records.KernelTime",
    ],
    "polytape_pipeline": [
        "polytape_pipeline._parameters.Parameters",
        "polytape_pipeline._results.Results",
        "polytape_pipeline._asset_manager.Hold",
        "polytape_pipeline._stats.Latency",
    ],
}
_HOOKS = {"polytape.plugin": "polytape._plugins.hooks"}
# Exported classes whose instances come from functions, so that their constructors are not public.
_NOT_CONSTRUCTED = {"Network", "Profile", "Program", "Result", "Stage", "Tape", "Tensor"}
# Members that other packages of the core call, and that users should not.
_INTERNAL = {
    "Engine": {"context"},
    "Tape": {"result_tree"},
    "Tensor": {
        "executor_for_read", "grad_edge", "note_write", "set_grad_leaf", "set_grad_node",
        "set_impl", "set_stored_grad", "shallow_copy", "traced",
    },
}  # fmt: skip
_SPECIAL_METHODS = {
    "__array__", "__array_namespace__", "__call__", "__contains__", "__dlpack__",
    "__dlpack_device__", "__enter__", "__getitem__", "__iter__", "__len__", "__setitem__",
}  # fmt: skip
_KINDS = {
    inspect.Parameter.POSITIONAL_ONLY: griffe.ParameterKind.positional_only,
    inspect.Parameter.POSITIONAL_OR_KEYWORD: griffe.ParameterKind.positional_or_keyword,
    inspect.Parameter.VAR_POSITIONAL: griffe.ParameterKind.var_positional,
    inspect.Parameter.KEYWORD_ONLY: griffe.ParameterKind.keyword_only,
    inspect.Parameter.VAR_KEYWORD: griffe.ParameterKind.var_keyword,
}


def _is_ours(value: object) -> bool:
    return (getattr(value, "__module__", None) or "").startswith("polytape")


def _entries(module_name: str) -> Iterator[tuple[str, Any, set[str]]]:
    """Yield the name, value and labels of everything on a module's page."""
    module = importlib.import_module(module_name)
    for name in module.__all__:
        if not isinstance(getattr(module, name), ModuleType):
            yield name, getattr(module, name), set()
    for path in _RETURNED.get(module_name, ()):
        yield path.rpartition(".")[2], pkgutil.resolve_name(path), {"returned"}
    if module_name in _HOOKS:
        for name, hook in vars(importlib.import_module(_HOOKS[module_name])).items():
            if name.startswith("polytape_"):
                yield name, hook, {"hook"}


@functools.cache
def _class_paths() -> dict[type, str]:
    """Map each public class to the first name under which the reference shows it."""
    paths: dict[type, str] = {}
    for module_name in MODULES:
        for name, value, _ in _entries(module_name):
            if isinstance(value, type) and _is_ours(value):
                paths.setdefault(value, f"{module_name}.{name}")
    return paths


def _classes_in_scope(module_name: str) -> dict[str, str]:
    """Map the name of each public class to its path, as a module's docstrings mean it.

    Where classes share a name, the module's own wins, and then the one nearest the top.
    """
    paths = sorted(_class_paths().values(), key=lambda path: -path.count("."))
    paths.sort(key=lambda path: path.rpartition(".")[0] in ("polytape", module_name))
    paths.sort(key=lambda path: path.rpartition(".")[0] == module_name)
    return {path.rpartition(".")[2]: path for path in paths}


def _default(value: object) -> str | None:
    """Return the text for a default value, which is `...` for a private sentinel."""
    if value is inspect.Parameter.empty:
        return None
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, enum.Enum):
        return str(value)
    if value is None or type(value) in (bool, int, float, str, bytes, tuple):
        return repr(value)
    name = getattr(value, "__name__", "")
    return name if name.isidentifier() and not name.startswith("_") else "..."


def _own_docstring(value: Any) -> str | None:
    """Return a docstring that was written for this object, and not inherited or generated."""
    text = value.__doc__
    if not text or text == type(value).__doc__:
        return None
    is_generated = isinstance(value, type) and text.startswith(f"{value.__name__}(")
    return None if is_generated else text


def _docstring(text: str | None) -> griffe.Docstring | None:
    if not text:
        return None
    # Griffe formats `>>>` lines only under the plural heading.
    text = re.sub(r"^Example:$", "Examples:", inspect.cleandoc(text), flags=re.MULTILINE)
    text = re.sub(r"`docs/([\w/-]+\.md)`", r"[\1](../\1)", text)
    return griffe.Docstring(text, parser="google")


def _parameter_names(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def described_attributes(cls: griffe.Object) -> list[str]:
    """Return the names in the `Attributes:` section of a class's docstring."""
    sections = cls.docstring.parse(warnings=False) if cls.docstring else []
    return [
        attribute.name
        for section in sections
        if isinstance(section, griffe.DocstringSectionAttributes)
        for attribute in section.value
    ]


def _method_signature(owner: type, name: str, method: Any) -> inspect.Signature:
    """Return a method's signature. `x.sum(...)` and its like forward to `polytape.sum(x, ...)`."""
    signature = inspect.signature(method)
    if owner is pt.Tensor and list(signature.parameters) == ["self", "args", "kwargs"]:
        signature = inspect.signature(getattr(pt, name))
        first, *others = signature.parameters.values()
        return signature.replace(parameters=[first.replace(name="self"), *others])
    return signature


class _Page:
    """Builds the Griffe objects of one public module."""

    def __init__(self, module: griffe.Module) -> None:
        self._module = module
        # Annotations are resolved in this scope, so that they link to public names.
        scope = griffe.Module("scope")
        targets = _classes_in_scope(module.path) | {"pt": "polytape", "nn": "polytape.nn"}
        for name, target in targets.items():
            scope.members[name] = griffe.Alias(name, target)
        self._scope = griffe.Docstring("", parent=scope)

    def members(self) -> Iterator[griffe.Object]:
        for name, value, labels in _entries(self._module.path):
            member: griffe.Attribute | griffe.Function | griffe.Class
            if not (callable(value) and _is_ours(value)):
                member = self._attribute(name, f"{self._module.path}.{name}")
                if value is None or isinstance(value, int | float | np.dtype):
                    member.value = repr(value)
            elif not isinstance(value, type):
                member = self._function(name, value)
            elif _class_paths()[value] == f"{self._module.path}.{name}":
                member = self._class(name, value, not labels and name not in _NOT_CONSTRUCTED)
            else:
                first = _class_paths()[value]
                member = griffe.Attribute(name, docstring=_docstring(f"See [`{first}`][]."))
            member.labels |= labels
            yield member

    def _annotation(self, annotation: Any) -> str | griffe.Expr | None:
        if annotation is inspect.Parameter.empty or annotation is None:
            return None
        text = getattr(annotation, "__forward_arg__", annotation)
        if not isinstance(text, str):
            text = re.sub(r"\bpolytape[\w.]*\.", "", inspect.formatannotation(text))
        text = re.sub(r"\b_(?=[A-Z])", "", text)
        return griffe.parse_docstring_annotation(text, self._scope)

    def _attribute(self, name: str, source_path: str) -> griffe.Attribute:
        """Build an attribute. Its docstring, if it has one, exists only in the source code."""
        attribute = griffe.Attribute(name)
        with contextlib.suppress(KeyError, griffe.AliasResolutionError):
            source = self._module.modules_collection.get_member(source_path)
            if source.is_attribute and source.docstring:
                attribute.docstring = _docstring(source.docstring.value)
                attribute.annotation = self._annotation(
                    source.annotation and str(source.annotation)
                )
        return attribute

    def _function(
        self, name: str, function: Any, signature: inspect.Signature | None = None
    ) -> griffe.Function:
        signature = signature or inspect.signature(function)
        parameters = [
            griffe.Parameter(
                parameter.name,
                annotation=self._annotation(parameter.annotation),
                kind=_KINDS[parameter.kind],
                default=_default(parameter.default),
            )
            for parameter in signature.parameters.values()
        ]
        return griffe.Function(
            name,
            parameters=griffe.Parameters(*parameters),
            returns=self._annotation(signature.return_annotation),
            docstring=_docstring(_own_docstring(function)),
        )

    def _class(self, name: str, cls: type, is_constructed: bool) -> griffe.Class:
        public_bases = [base for base in cls.__mro__[1:] if base in _class_paths()]
        inherited = {ancestor for base in public_bases for ancestor in base.__mro__}
        # A private base has no entry, so its members are shown as the class's own.
        owners = [base for base in cls.__mro__ if _is_ours(base) and base not in inherited]
        bases = [base.__name__ for base in public_bases[:1]]
        if issubclass(cls, BaseException):
            builtin = (base for base in cls.__mro__ if base.__module__ == "builtins")
            bases += [base.__name__ for base in builtin if base not in inherited][:1]
        result = griffe.Class(
            name,
            bases=[self._annotation(base) or base for base in bases],
            docstring=_docstring(_own_docstring(cls)),
        )
        if is_constructed and not getattr(cls, "_is_protocol", False):
            with contextlib.suppress(ValueError):  # Built-in exceptions have no signature.
                result.set_member("__init__", self._constructor(cls))
        # The constructor's parameters and the `Attributes:` section need no second entry.
        skipped = {*_INTERNAL.get(name, ()), *described_attributes(result)}
        parameters = result["__init__"].parameters if "__init__" in result.members else ()
        for owner in owners:
            declared = inspect.get_annotations(owner)
            for key in [*declared, *vars(owner), *self._fields(owner)]:
                is_public = not key.startswith("_") or key in _SPECIAL_METHODS
                if not is_public or key in result.members or key in skipped:
                    continue
                member = self._member(owner, key, public_bases)
                if member is None and key in declared and key not in parameters:
                    member = griffe.Attribute(key, annotation=self._annotation(declared[key]))
                if member is not None:
                    result.set_member(key, member)
        return result

    def _constructor(self, cls: Any) -> griffe.Function:
        signature = inspect.signature(cls)
        if cls.__init__ is object.__init__ and list(signature.parameters) == ["args", "kwargs"]:
            signature = inspect.Signature()
        constructor = self._function("__init__", cls, signature)
        constructor.parameters = griffe.Parameters(
            griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword),
            *constructor.parameters,
        )
        constructor.returns = None
        written = _own_docstring(cls.__init__) if "__init__" in vars(cls) else None
        constructor.docstring = _docstring(written)
        return constructor

    def _fields(self, cls: type) -> list[str]:
        """Return the attributes that the source code assigns, including those in `__init__`."""
        try:
            source = self._module.modules_collection[f"{cls.__module__}.{cls.__qualname__}"]
        except KeyError:
            return []
        return list(source.members)

    def _member(self, owner: type, name: str, bases: list[type]) -> griffe.Object | None:
        """Build a member of a class, or return None if it has nothing of its own to show."""
        value = vars(owner).get(name)
        overridden = next((getattr(base, name) for base in bases if hasattr(base, name)), None)
        if isinstance(value, property | functools.cached_property):
            if overridden is not None and not _own_docstring(value):
                return None
            getter = value.fget if isinstance(value, property) else value.func
            returns = getattr(getter, "__annotations__", {}).get("return")
            attribute = griffe.Attribute(name, annotation=self._annotation(returns))
            attribute.docstring = _docstring(_own_docstring(value))
            attribute.labels.add("property")
            return attribute
        function = getattr(value, "__func__", value)
        if not inspect.isfunction(function):
            attribute = self._attribute(name, f"{owner.__module__}.{owner.__qualname__}.{name}")
            return attribute if attribute.docstring else None
        method = self._function(name, function, _method_signature(owner, name, function))
        if isinstance(value, classmethod | staticmethod):
            method.labels.add(type(value).__name__)
        if callable(overridden) and not method.docstring:
            # An override such as `forward` is still worth showing if it takes other arguments.
            if _parameter_names(overridden) == _parameter_names(function):
                return None
            method.labels.add("override")
        return method


class PublicApi(griffe.Extension):
    """Replaces the members of each public module with those that the reference shows."""

    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        collection = pkg.modules_collection
        modules = [collection[name] for name in MODULES if name.partition(".")[0] == pkg.name]
        # Build all pages before changing any, because they read the source code's definitions.
        for module, members in [(module, list(_Page(module).members())) for module in modules]:
            # A `Raises:` section finds its names in the module. Point them to the public paths.
            for name, path in _classes_in_scope(module.path).items():
                if name not in module.members or module.members[name].is_alias:
                    module.members[name] = griffe.Alias(name, path, parent=module)
            for member in module.members.values():
                member.public = False
            for member in members:
                module.members[member.name] = member
                member.parent = module
                shown: Any
                for shown in (member, *member.members.values()):
                    shown.public = True
                    if shown.docstring:
                        shown.docstring.parent = shown
            module.docstring = _docstring(module.docstring.value if module.docstring else None)
            if module.docstring:
                module.docstring.parent = module


def load() -> dict[str, list[griffe.Object]]:
    """Return the objects on each page of the reference, by the module's name."""
    loader = griffe.GriffeLoader(extensions=griffe.load_extensions(PublicApi()))
    for package in sorted({name.partition(".")[0] for name in MODULES}):
        loader.load(package)
    modules = {name: loader.modules_collection[name] for name in MODULES}
    return {
        name: [x for x in module.members.values() if x.public] for name, module in modules.items()
    }
