"""Adding modules to a graph, and keeping its module tree in step with its nodes."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import fx, nn

from fxquant.graph import analysis, dataflow
from fxquant.graph.checkpointing import CHECKPOINT
from fxquant.graph.info import info_of
from fxquant.graph.module import ANCHOR, Captured, Scope, fetch, join
from fxquant.internals.torch import buffer_dict, child_dict, member_dicts, parameter_dict, set_member_dicts

PLACE_IN_MODEL = ("owner", "source", CHECKPOINT)
"""The keys of a node's `meta` that a node which stands in for it takes over."""


def _ancestors(paths: Iterable[str]) -> set[str]:
    """The paths of all the modules above these."""
    split = [path.split(".") for path in paths]
    return {".".join(parts[:length]) for parts in split for length in range(1, len(parts))}


def swap_modules(root: nn.Module, replacements: Mapping[Any, nn.Module]) -> None:
    """Replace modules wherever they are held. The nodes that call them stay as they are."""
    for holder in list(root.modules()):
        children = child_dict(holder)
        for name, child in children.items():
            if child in replacements:
                children[name] = replacements[child]


class Editor:
    """A batch of edits. New modules wait under temporary names until `finish` knows which names came free."""

    def __init__(self, graph: Captured) -> None:
        self.graph = graph
        self._waiting: dict[str, tuple[str, nn.Module]] = {}
        self._called_before = {str(node.target) for node in graph.graph.find_nodes(op="call_module")}

    def add(self, module: nn.Module, wanted_path: str) -> str:
        """Register `module`, and return the target that nodes use for it until `finish`."""
        name = f"_waiting{len(self._waiting)}"
        self._waiting[name] = (wanted_path or "layer", module)
        self.graph.add_module(name, module.train(self.graph.training))
        return name

    def call(self, target: str, args: tuple[Any, ...], like: fx.Node, before: fx.Node) -> fx.Node:
        """A module call whose result has the shape of `like`."""
        name = self._wanted_path(target).replace(".", "_")
        with self.graph.graph.inserting_before(before):
            node = self.graph.graph.create_node("call_module", target, args, name=name)
        node.meta.update({key: like.meta[key] for key in (*PLACE_IN_MODEL, "shape", "dtype") if key in like.meta})
        return node

    def insert_after(self, source: fx.Node, target: str, readers: Iterable[fx.Node]) -> fx.Node:
        """Make `readers` read the result of calling `target` on `source`."""
        readers = list(readers)
        node = self.call(target, (source,), like=source, before=min(readers))
        for reader in readers:
            reader.replace_input_with(source, node)
        return node

    def _wanted_path(self, target: str) -> str:
        head, _, rest = target.partition(".")
        return join(self._waiting[head][0], rest) if head in self._waiting else target

    def finish(self, annotate: bool = True) -> None:
        """Remove dead code and unused modules, and give the new modules their names."""
        graph = self.graph
        dataflow.remove_dead_code(graph)
        uses = [node for node in graph.graph.nodes if node.op in ("call_module", "get_attr")]
        used = {node.target for node in uses if not dataflow.is_mode_flag(node)}
        read = [node.target for node in uses if node.op == "get_attr" and node.target in used]
        occupied = used | {path.rpartition(".")[0] for path in read}
        ancestors = _ancestors(used)
        final_paths = {}
        for name, (wanted, module) in self._waiting.items():
            delattr(graph, name)
            final_paths[name] = self._place(module, wanted, occupied, ancestors)
            occupied.add(final_paths[name])
        for node in uses:
            head, _, rest = node.target.partition(".")
            if head in final_paths:
                node.target = join(final_paths[head], rest)
        kept = {node.target for node in uses}
        if ANCHOR in buffer_dict(graph):
            kept.add(ANCHOR)
        self._prune(kept)
        graph.recompile()
        example = graph.example if annotate else None
        if example is not None:
            analysis.annotate(graph, example)

    def _place(self, module: nn.Module, wanted: str, occupied: set[str], ancestors: set[str]) -> str:
        """Put `module` at the path `wanted`, or with a number after it if that is taken. Return the path."""
        *outer, stem = wanted.split(".")
        parent: nn.Module = self.graph
        for part in outer:
            if part not in child_dict(parent):
                child_dict(parent)[part] = Scope().train(parent.training)
            parent = child_dict(parent)[part]
        siblings = child_dict(parent)
        name = stem
        count = 0
        while join(*outer, name) in occupied or (name not in siblings and hasattr(parent, name)):
            count += 1
            name = f"{stem}_{count}"
        path = join(*outer, name)
        previous = siblings.get(name)
        if previous is not None and path in ancestors:  # Nodes still use its children, so the new module adopts them.
            for child_name, child in child_dict(previous).items():
                child_dict(module).setdefault(child_name, child)
        siblings[name] = module
        return path

    def _prune(self, used: set[str]) -> None:
        """Drop what no node uses. An opaque parent may read anything, so there drop only what these edits retired."""
        ancestors = _ancestors(used)
        targets = [fetch(self.graph, path) for path in used]
        alive = {inner for target in targets if isinstance(target, nn.Module) for inner in target.modules()}
        has_opaque_parent = info_of(self.graph).stands_for is not None

        def prune(module: nn.Module, prefix: str) -> None:
            if not has_opaque_parent:
                for tensors in (parameter_dict(module), buffer_dict(module)):
                    for name in [name for name in tensors if join(prefix, name) not in used]:
                        del tensors[name]
            children = child_dict(module)
            for name, child in list(children.items()):
                if child is None or child in alive:
                    continue
                path = join(prefix, name)
                if path in ancestors and not isinstance(child, Scope):  # A folded norm may have adopted children.
                    child = children[name] = _scope_with_members_of(child)
                is_needed = path in ancestors
                if isinstance(child, Scope):
                    prune(child, path)
                    is_needed = is_needed or bool(child_dict(child))
                if not is_needed and (path in self._called_before or not has_opaque_parent):
                    del children[name]

        prune(self.graph, "")


def _scope_with_members_of(module: nn.Module) -> Scope:
    scope = Scope().train(module.training)
    children, parameters, buffers = member_dicts(module)
    set_member_dicts(scope, children=children, parameters=parameters, buffers=buffers)
    return scope
