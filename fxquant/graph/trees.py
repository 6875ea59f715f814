"""Nested arguments and results: tuples, lists, mappings, dataclasses and plain objects around tensors.

An object may refer to itself, so each walk carries the ids of the containers above it as `_ancestors`.
"""

import copy
import enum
import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fxquant.graph.unread import Unread, kind_of

LITERALS = (type(None), bool, int, float, complex, str, type(...), torch.dtype, torch.device)
_LEAVES = (Tensor, Unread, enum.Enum, ModuleType, *LITERALS)
_DIGEST = re.compile("sha256:[0-9a-f]{16}")

Place = tuple[int, ...]
"""The way to a part of a tree. It holds positions, since a key may be the user's data."""


def parts_of(tree: Any) -> dict[Any, Any] | None:
    """The children of a container by key, or None for a leaf."""
    if isinstance(tree, _LEAVES) or callable(tree):
        return None
    if isinstance(tree, (tuple, list)):
        return dict(enumerate(tree))
    if isinstance(tree, slice):
        return dict(enumerate((tree.start, tree.stop, tree.step)))
    if isinstance(tree, Mapping):
        return dict(tree)
    if hasattr(tree, "__dataclass_fields__") and not hasattr(tree, "__dict__"):
        return {name: getattr(tree, name) for name in tree.__dataclass_fields__}
    return getattr(tree, "__dict__", None)


def with_parts(tree: Any, parts: dict[Any, Any]) -> Any:
    """A copy of the container with these children."""
    if isinstance(tree, slice) or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        return type(tree)(*parts.values())
    if isinstance(tree, (tuple, list)):
        return type(tree)(list(parts.values()))
    result = copy.copy(tree)
    for key, part in parts.items():
        if isinstance(tree, Mapping):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # A frozen dataclass refuses setattr.
    return result


def map_leaves(function: Callable[[Any], Any], tree: Any, _ancestors: tuple[int, ...] = ()) -> Any:
    """A copy of `tree`, with the same container types, in which `function` has replaced each leaf."""
    parts = parts_of(tree)
    if parts is None:
        return function(tree)
    if id(tree) in _ancestors:
        return tree
    return with_parts(tree, {key: map_leaves(function, part, (*_ancestors, id(tree))) for key, part in parts.items()})


def leaves(tree: Any, _ancestors: tuple[int, ...] = ()) -> list[Any]:
    parts = parts_of(tree)
    if parts is None:
        return [tree]
    if id(tree) in _ancestors:
        return []
    return [leaf for part in parts.values() for leaf in leaves(part, (*_ancestors, id(tree)))]


def leaves_by_place(tree: Any, _ancestors: tuple[int, ...] = ()) -> dict[Place, Any]:
    parts = parts_of(tree)
    if parts is None:
        return {(): tree}
    if id(tree) in _ancestors:
        return {}
    found = (leaves_by_place(part, (*_ancestors, id(tree))) for part in parts.values())
    return {(index, *place): leaf for index, each in enumerate(found) for place, leaf in each.items()}


def map_places(function: Callable[[Any], Any], tree: Any, places: Collection[Place]) -> Any:
    """A copy of `tree` in which `function` has replaced the part at each of these places that it has."""
    if () in places:
        return function(tree)
    parts = parts_of(tree) if places else None
    if parts is None:
        return tree
    changed = {}
    for index, (key, part) in enumerate(parts.items()):
        changed[key] = map_places(function, part, [place[1:] for place in places if place[0] == index])
    return with_parts(tree, changed)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def tensors_by_keys(tree: Any, _ancestors: tuple[int, ...] = ()) -> dict[tuple[Any, ...], Tensor]:
    """Each tensor of `tree`, under the keys, fields and indices that lead to it."""
    if isinstance(tree, Tensor):
        return {(): tree}
    if id(tree) in _ancestors:
        return {}
    parts = tree._asdict() if hasattr(tree, "_asdict") else parts_of(tree)
    found: dict[tuple[Any, ...], Tensor] = {}
    for key, part in (parts or {}).items():
        found |= {(key, *rest): x for rest, x in tensors_by_keys(part, (*_ancestors, id(tree))).items()}
    return found


def named_tensors(tree: Any, name: str) -> dict[str, Tensor]:
    """Each tensor of `tree`, under `name` and the keys that lead to the tensor, joined by dots."""
    return {".".join([name, *map(format, keys)]): x for keys, x in tensors_by_keys(tree).items()}


def without_caches(result: Any) -> Any:
    """A model's result without its KV cache, which is there for the next call and is no part of the answer."""
    if not isinstance(result, (tuple, list, Mapping)):
        return result
    parts = parts_of(result) or {}
    answer = {key: part for key, part in parts.items() if not hasattr(part, "get_seq_length")}
    return answer if len(answer) < len(parts) else result


def with_tensors(tree: Any, tensors: list[Any] | tuple[Any, ...]) -> Any:
    """`tree` with its tensors replaced, in order."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)


def fingerprint(trees: Iterable[Any]) -> str:
    """A hash of the shapes and values of all the tensors."""
    digest = hashlib.sha256()
    for tree in trees:
        for x in tensors_in(tree):
            digest.update(str(tuple(x.shape)).encode())
            digest.update(x.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def is_digest(value: Any) -> bool:
    return isinstance(value, str) and bool(_DIGEST.fullmatch(value))


def digest_of(text: str) -> str:
    """What is kept of a string, which may be a path or a name. A guard takes it for the string itself."""
    if not text or is_digest(text):
        return text
    return "sha256:" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def is_text(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(value, enum.Enum)


def describe(tree: Any, _ancestors: tuple[int, ...] = ()) -> str:
    """What a trace relies on, as text: structure, ranks, numbers and the digests of strings, but no sizes."""
    parts = parts_of(tree)
    if parts is None or id(tree) in _ancestors:
        return _describe_leaf(tree)
    described = {key: describe(part, (*_ancestors, id(tree))) for key, part in parts.items()}
    if isinstance(tree, (tuple, list)):
        return f"[{', '.join(described.values())}]"
    return "{" + ", ".join(f"{key}: {text}" for key, text in described.items()) + "}"


def _describe_leaf(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"a {leaf.dim()}-D tensor"
    if isinstance(leaf, Unread):
        return f"any {kind_of(leaf.hidden)}"
    if is_text(leaf):
        return repr(digest_of(str(leaf)))
    if isinstance(leaf, (enum.Enum, type, *LITERALS)):
        return repr(leaf)
    return f"a {type(leaf).__name__}"
