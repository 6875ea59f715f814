"""Adding modules to a graph, and keeping its module tree in step with its nodes."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import fx, nn

from fxquant.graph import analysis
from fxquant.graph.info import info_of
from fxquant.graph.module import ANCHOR, Captured, Scope, fetch, join


def _prefixes(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts))]


def swap_modules(root: nn.Module, replacements: Mapping[Any, nn.Module]) -> None:
    """Wherever they are held, and with their calls as they are."""
    for holder in list(root.modules()):
        for name, child in holder._modules.items():
            if child in replacements:
                holder._modules[name] = replacements[child]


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
        with self.graph.graph.inserting_before(before):
            node = self.graph.graph.create_node("call_module", target, args, name=_node_name(self._wanted(target)))
        node.meta = {key: like.meta[key] for key in ("owner", "source", "shape", "dtype") if key in like.meta}
        return node

    def insert_after(self, source: fx.Node, target: str, readers: Iterable[fx.Node]) -> fx.Node:
        """Make `readers` read the result of calling `target` on `source`."""
        readers = list(readers)
        node = self.call(target, (source,), like=source, before=min(readers))
        for reader in readers:
            reader.replace_input_with(source, node)
        return node

    def _wanted(self, target: str) -> str:
        head, _, rest = target.partition(".")
        return join(self._waiting[head][0], rest) if head in self._waiting else target

    def finish(self, annotate: bool = True) -> None:
        graph = self.graph
        analysis.remove_dead_code(graph)
        uses = [node for node in graph.graph.nodes if node.op in ("call_module", "get_attr")]
        called = {node.target for node in uses if not analysis.is_mode_flag(node)}
        occupied = called | {
            node.target.rpartition(".")[0] for node in uses if node.target in called and node.op == "get_attr"
        }
        above = {prefix for path in called for prefix in _prefixes(path)}
        renamed = {}
        for name, (wanted, module) in self._waiting.items():
            delattr(graph, name)
            renamed[name] = self._place(module, wanted, occupied, above)
            occupied.add(renamed[name])
        for node in uses:
            head, _, rest = node.target.partition(".")
            node.target = join(renamed.get(head, head), rest)
        self._prune({node.target for node in uses} | ({ANCHOR} & graph._buffers.keys()))
        graph.recompile()
        if annotate and (example := graph.example) is not None:
            analysis.annotate(graph, example)

    def _place(self, module: nn.Module, wanted: str, occupied: set[str], above: set[str]) -> str:
        *outer, stem = wanted.split(".")
        parent: nn.Module = self.graph
        for part in outer:
            if part not in parent._modules:
                parent._modules[part] = Scope().train(parent.training)
            parent = parent._modules[part]  # type: ignore[assignment]
        name, count = stem, 0
        while join(*outer, name) in occupied or (name not in parent._modules and hasattr(parent, name)):
            count += 1
            name = f"{stem}_{count}"
        previous = parent._modules.get(name)
        if previous is not None and join(*outer, name) in above:
            module._modules.update(
                {key: child for key, child in previous._modules.items() if key not in module._modules}
            )
        parent._modules[name] = module
        return join(*outer, name)

    def _prune(self, used: set[str]) -> None:
        """Drop what no node uses. Below an opaque parent, which may read anything, only what these edits retired."""
        above = {prefix for path in used for prefix in _prefixes(path)}
        targets = [fetch(self.graph, path) for path in used]
        alive = {inner for target in targets if isinstance(target, nn.Module) for inner in target.modules()}
        keeps_all = info_of(self.graph).stands_for is not None

        def prune(module: nn.Module, prefix: str) -> bool:
            """Whether anything is left that is alive."""
            for tensors in () if keeps_all else (module._parameters, module._buffers):
                for name in [name for name in tensors if join(prefix, name) not in used]:
                    del tensors[name]
            for name, child in list(module._modules.items()):
                path = join(prefix, name)
                if child is None or child in alive:
                    continue
                if path in above and not isinstance(child, Scope):  # a folded norm that had adopted children
                    module._modules[name] = scope = Scope().train(child.training)
                    vars(scope).update({key: vars(child)[key] for key in ("_modules", "_parameters", "_buffers")})
                    child = scope
                is_needed = (isinstance(child, Scope) and prune(child, path)) or path in above
                if not is_needed and (path in self._called_before or not keeps_all):
                    del module._modules[name]
            return bool(module._modules)

        prune(self.graph, "")


def _node_name(path: str) -> str:
    return path.replace(".", "_")
