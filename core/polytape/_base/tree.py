"""Flattens nested containers into leaves and a structure, like JAX's pytrees."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from polytape._base.errors import ArgumentError
from polytape._base.subclasses import Subclass, take_subclass_apart

# A tree is made of tuples, so that it is hashable and a tape can store it. Its forms are:
#   ("leaf",)
#   ("const", value, type name)
#   ("tuple", *trees) and ("list", *trees)
#   ("dict", keys, *trees)
#   ("subclass", Subclass, items, attributes, slots)
#   ("object", class, aux data, *trees), for a class with JAX's `tree_flatten`
Tree = tuple[Any, ...]
LEAF: Tree = ("leaf",)
MAX_DEPTH = 32


def check_depth(depth: int) -> int:
    """Return the depth of a container's items, or raise if it exceeds the limit."""
    if depth >= MAX_DEPTH:
        raise ArgumentError(
            f"tuples, lists and dicts can be nested {MAX_DEPTH} deep, but these are deeper or "
            "contain themselves"
        )
    return depth + 1


def flatten(nested: Any, is_leaf: Callable[[Any], bool], leaves: list[Any], depth: int = 0) -> Tree:
    """Append the leaves of `nested` to `leaves`, and return its structure."""
    if is_leaf(nested):
        leaves.append(nested)
        return LEAF
    head: Tree
    items: Iterable[Any] = nested
    if taken_apart := take_subclass_apart(nested):
        subclass, parts = taken_apart
        return ("subclass", subclass, *[_flatten_part(x, is_leaf, leaves, depth) for x in parts])
    if isinstance(nested, tuple):
        head = ("tuple",)
    elif isinstance(nested, list):
        head = ("list",)
    elif isinstance(nested, dict):
        head, items = ("dict", tuple(nested)), nested.values()
    elif hasattr(type(nested), "tree_flatten"):
        items, aux_data = nested.tree_flatten()
        head = ("object", type(nested), aux_data)
    else:  # True == 1, so the type's name keeps the two apart.
        return ("const", nested, type(nested).__name__)
    depth = check_depth(depth)
    return (*head, *[flatten(item, is_leaf, leaves, depth) for item in items])


def _flatten_part(part: Any, is_leaf: Callable[[Any], bool], leaves: list[Any], depth: int) -> Tree:
    """Flatten a subclass's items or attributes, whose container is never a leaf itself."""
    return flatten(part, lambda x: x is not part and is_leaf(x), leaves, depth)


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    """Rebuild the containers that `tree` describes around `leaves`."""
    match tree:
        case ("leaf",):
            return next(leaves)
        case ("const", value, _):
            return value
        case ("tuple", *children):
            return tuple(unflatten(child, leaves) for child in children)
        case ("list", *children):
            return [unflatten(child, leaves) for child in children]
        case ("subclass", Subclass() as subclass, *children):
            return subclass.build(*[unflatten(child, leaves) for child in children])
        case ("object", type() as cls, aux_data, *children):
            items = [unflatten(child, leaves) for child in children]
            return cls.tree_unflatten(aux_data, items)  # type: ignore[attr-defined]
        case ("dict", tuple(keys), *children):
            return {k: unflatten(child, leaves) for k, child in zip(keys, children, strict=True)}
    raise ValueError(f"{tree!r} is not a tree")


def in_order_of(tree: Tree, nested: Any) -> Any:
    """Give plain dicts the order of keys that they have in the tree, if they have those keys."""
    match tree:
        case ("dict", keys, *children) if type(nested) is dict and nested.keys() == set(keys):
            return {
                k: in_order_of(child, nested[k]) for k, child in zip(keys, children, strict=True)
            }
        case ("tuple" | "list", *children) if type(nested) in (tuple, list):
            if len(nested) == len(children):
                return type(nested)(map(in_order_of, children, nested))
    return nested


def leaf_names(tree: Tree, name: str = "") -> Iterator[str]:
    """Yield a name for each leaf, built from the keys and positions that lead to it."""
    match tree:
        case ("leaf",):
            yield name or "output"
        case ("dict", keys, *children):
            for key, child in zip(keys, children, strict=True):
                yield from leaf_names(child, f"{name}.{key}" if name else str(key))
        case ("tuple" | "list", *children):
            for position, child in enumerate(children):
                yield from leaf_names(child, f"{name or 'output'}.{position}")


def portable(tree: Tree) -> Tree:
    """Replace subclasses and objects by plain containers, since a file cannot store a class."""
    match tree:
        case ("subclass", _, items, *attributes):
            with_leaves = [x for x in map(portable, attributes) if any(leaf_names(x))]
            return ("tuple", portable(items), *with_leaves) if with_leaves else portable(items)
        case ("object", _, _, *children):
            return ("tuple", *map(portable, children))
        case ("tuple" | "list" as tag, *children):
            return (tag, *map(portable, children))
        case ("dict", keys, *children):
            return ("dict", keys, *map(portable, children))
    return tree
