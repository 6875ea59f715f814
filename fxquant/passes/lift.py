"""Turns functional convs, Linears and norms into module calls, so that later passes see one spelling."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.graph import nodes
from fxquant.graph.analysis import constant_value
from fxquant.graph.dataflow import ancestors, is_mode_flag, nodes_in, readers, target_name
from fxquant.graph.editing import Editor
from fxquant.graph.module import fetch, join, shallow_copy
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op, ops
from fxquant.graph.routers import routers_among
from fxquant.graph.state import LIFTED_FROM
from fxquant.internals.torch import buffer_dict, is_erased, parameter_dict, set_member_dicts

_EXACT_EPS = 2.0**-10
"""Torch wants a positive `eps`. With this one, `(1 - eps) + eps` is exactly 1 in any dtype."""


class Lifter:
    def __init__(self, editor: Editor, constants: set[fx.Node]) -> None:
        self.editor, self.graph, self.constants = editor, editor.graph, constants
        self._targets: dict[Any, str] = {}
        """The modules made so far. Calls with the same weights and options share a module."""
        self._batch_counters: set[str] = set()
        """The paths of the `num_batches_tracked` of lifted norms, which now count for themselves."""
        self._norm_paths = {path for path, module in self.graph.named_modules() if hasattr(module, "running_var")}

    def run(self) -> None:
        found = ops(self.graph)
        # A router stays float, and the model's own Python must still find the weight where it was.
        routers = routers_among(found)
        for op in found:
            if op.kind == "conv" and op.module is not None and op.module.transposed:
                self._crop_to_output_size(op)
            if op.module is not None or op.node in self.constants or op.node in routers or is_erased(op.node):
                continue
            if op.is_layer:
                self._lift_layer(op, op.named_arguments)
            elif op.kind == "matmul" and not op.node.kwargs:
                self._lift_layer(op, dict(zip(("input", "weight"), op.node.args, strict=True)))
            elif op.spelling is torch.addmm and not op.node.kwargs:
                self._lift_layer(op, dict(zip(("bias", "input", "weight"), op.node.args, strict=True)))
            elif op.kind == "batch_norm":
                self._lift_norm(op, op.named_arguments)
            elif op.has(Trait.ARITHMETIC):
                self._lift_arithmetic_norm(op)
        for node in self.graph.graph.find_nodes(op="call_function", target=nodes.when_training):
            if node.args[2].target in self._batch_counters:
                self.graph.graph.erase_node(node)
        for node in sorted(self.constants, reverse=True):
            if not node.users:
                self.graph.graph.erase_node(node)

    def _are_constant(self, arguments: Any) -> bool:
        return self.constants.issuperset(nodes_in(arguments))

    def _tensor_paths(self, node: fx.Node) -> list[str]:
        paths = []
        for ancestor in ancestors(node):
            source = Op(self.graph, ancestor)
            if source.module is not None:
                paths += [path for path, _ in source.module.named_parameters(source.path)]
            elif source.node.op == "get_attr":
                paths.append(str(source.node.target))
        return [path for path in paths if fetch(self.graph, path).numel()]

    def _swap(
        self, op: Op, x: fx.Node, key: Any, path: str, build: Callable[[], nn.Module], may_be_fused: bool = False
    ) -> fx.Node:
        if key not in self._targets:
            module = build()
            if may_be_fused:
                vars(module)[LIFTED_FROM] = path
            self._targets[key] = self.editor.add(module, path)
        call = self.editor.call(self._targets[key], (x,), like=op.node, before=op.node)
        op.node.replace_all_uses_with(call)
        self.graph.graph.erase_node(op.node)
        return call

    def _crop_to_output_size(self, op: Op) -> None:
        """`conv(x, output_size)` picks an output padding at run time. Pad the most that it can, and crop."""
        x, size = op.operands[0], op.node.kwargs.get("output_size")
        if len(op.node.args) > 1:
            size = op.node.args[1]
        if isinstance(size, fx.Node) and size.target is torch.Size:
            size = size.args[0]
        if size is None:
            op.node.args = (x,)
            op.node.kwargs = {}
        elif isinstance(size, (list, tuple)):
            widest = shallow_copy(op.module, type(op.module), hooks=True)
            widest.output_padding = tuple(stride - 1 for stride in op.module.stride)  # type: ignore[assignment]
            crop: Any = (..., *(slice(length) for length in size[-len(op.module.stride) :]))
            call = self._swap(op, x, op.node.target, op.path, lambda: widest)
            with self.graph.graph.inserting_after(call):
                cropped = self.graph.graph.call_function(operator.getitem, (call, crop))
            with self.graph.graph.inserting_after(cropped):
                dense = self.graph.graph.call_method("contiguous", (cropped,))
            call.replace_all_uses_with(dense, lambda user: user is not cropped)

    def _without_sizes(self, op: Op, x: fx.Node, arguments: dict[str, Any]) -> fx.Node:
        """Take options that were computed from the input's size out of a conv's `arguments`, and return its input."""
        _, per_group, *kernel = arguments["weight"].meta["shape"]
        if not self._are_constant(arguments.get("groups")):  # A fixed weight allows only one number of groups.
            arguments["groups"] = x.meta["shape"][-1 - len(kernel)] // per_group
        padding = arguments.get("padding")
        if self._are_constant(padding):
            return x
        widths = list(padding) if isinstance(padding, (list, tuple)) else [padding] * len(kernel)
        on_both_sides = [width for width in reversed(widths) for _ in range(2)]
        arguments["padding"] = 0
        with self.graph.graph.inserting_before(op.node):
            return self.graph.graph.call_function(nn.functional.pad, (x, on_both_sides))

    def _lift_layer(self, op: Op, arguments: dict[str, Any]) -> None:
        x = arguments.pop("input")
        tensors = arguments["weight"], arguments.get("bias")
        if not isinstance(arguments["weight"], fx.Node) or not self._are_constant(tensors):
            return
        if op.kind == "conv" and op.shape and "transpose" not in target_name(op.node):
            x = self._without_sizes(op, x, arguments)
        if not self._are_constant(arguments):
            return
        values = dict(constant_value(self.graph, arguments))
        weight, bias = values.pop("weight"), values.pop("bias", None)
        sources = self._tensor_paths(arguments["weight"])
        learned = [path for path in sources if isinstance(fetch(self.graph, path), nn.Parameter)]
        is_real = isinstance(weight, Tensor) and weight.is_floating_point()
        if not is_real or (op.kind != "conv" and weight.dim() != 2):
            return
        if not op.is_layer:
            if not learned:  # A product with a fixed transform, such as a DCT, is no layer.
                return
            weight = weight.detach().t()
        if op.kind != "conv" and bias is not None and bias.shape != weight.shape[:1]:
            return
        trains = any(fetch(self.graph, path).requires_grad for path in learned)

        def build() -> nn.Module:
            module = _empty_conv(target_name(op.node), weight, values) if op.kind == "conv" else _empty_linear(weight)
            for name, value in {"weight": weight, "bias": bias}.items():
                if value is not None and not isinstance(value, nn.Parameter):
                    value = nn.Parameter(value.detach().contiguous().clone(), trains)
                setattr(module, name, value)
            return module

        owner, _, name = (learned or sources or [op.path])[0].rpartition(".")
        path = owner if name == "weight" else join(owner, name.removesuffix("_weight").lstrip("_"))
        self._swap(op, x, (op.spelling, *tensors, repr(values)), path, build)

    def _lift_norm(self, op: Op, arguments: dict[str, Any]) -> None:
        x, training = arguments.pop("input"), arguments.pop("training", False)
        follows_mode = isinstance(training, fx.Node) and is_mode_flag(training) and op.shape is not None
        if arguments["running_mean"] is None or not self._are_constant(arguments) or (training and not follows_mode):
            return
        values = constant_value(self.graph, arguments)
        path = (self._tensor_paths(arguments["running_mean"]) or [op.path])[0].rpartition(".")[0]
        settings = {name: values.get(name, default) for name, default in op.row.options.items()}

        def build() -> nn.Module:
            frozen = nodes.FrozenBatchNorm(
                settings["running_mean"], settings["running_var"], settings["weight"], settings["bias"], settings["eps"]
            )
            if not follows_mode:
                return frozen
            cls = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(len(op.shape or ()), nn.BatchNorm1d)
            norm = cls(len(frozen.running_mean), frozen.eps, settings["momentum"], affine=False)
            norm.to(frozen.running_mean.device)
            set_member_dicts(norm, parameters=parameter_dict(frozen))
            buffer_dict(norm).update(buffer_dict(frozen))
            norm.affine = frozen.weight is not None
            self._batch_counters.add(join(path, "num_batches_tracked"))
            return norm

        self._swap(op, x, (repr(arguments), len(op.shape or ())), path or op.path, build, may_be_fused=True)

    def _per_channel_operand(self, op: Op, x: fx.Node) -> Tensor | None:
        """The per-channel constant that `op` combines with `x`, if that is all it does."""
        if not op.has(Trait.ARITHMETIC) or op.node.kwargs or op.writes_in_place or len(op.operands) != 2:
            return None
        left, right = op.operands
        if op.has(Trait.COMMUTATIVE) and right is x:
            left, right = right, left
        shape = op.shape or ()
        if left is not x or right not in self.constants or len(shape) < 2 or shape != op.at(x).shape:
            return None
        constant = constant_value(self.graph, right)
        if not isinstance(constant, Tensor) or constant.dtype != op.dtype:
            return None
        broadcast_shape = (1,) * (len(shape) - constant.dim()) + constant.shape
        along_channels = (1, shape[1], *[1] * (len(shape) - 2))
        return constant.detach().flatten() if broadcast_shape == along_channels else None

    def _lift_arithmetic_norm(self, first: Op) -> None:
        """A frozen norm is often written as `x * scale + shift`, in a module that has running statistics."""
        owner = first.node.meta.get("owner")
        x = next((operand for operand in first.operands if operand not in self.constants), None)
        if not owner or not isinstance(x, fx.Node) or owner not in self._norm_paths:
            return
        chain: list[Op] = []
        scale: Any = 1.0
        shift: Any = 0.0
        op, source = first, x
        while op.node.meta.get("owner") == owner:
            constant = self._per_channel_operand(op, source)
            if constant is None:
                break
            factor, term = _as_factor_and_term(op.kind, constant)
            scale = scale * factor
            shift = shift * factor + term
            chain.append(op)
            if len(readers(op.node)) != 1:
                break
            source = op.node
            op = op.at(readers(op.node)[0])
        if not chain:
            return
        mean, variance = torch.zeros_like(scale), torch.full_like(scale, 1 - _EXACT_EPS)
        norm = nodes.FrozenBatchNorm(mean, variance, scale, shift, _EXACT_EPS)
        self._swap(chain[-1], x, chain[0].node, owner, lambda: norm, may_be_fused=True)
        for earlier in reversed(chain[:-1]):
            earlier.node.replace_all_uses_with(x)  # Only readers of its size are left.
            self.graph.graph.erase_node(earlier.node)


def _as_factor_and_term(kind: str, constant: Tensor) -> tuple[Tensor, Tensor | float]:
    """The arithmetic op `kind` with `constant` on its right, as `x * factor + term`."""
    if kind == "mul":
        return constant, 0
    if kind == "div":
        return 1 / constant, 0
    return torch.ones_like(constant), constant if kind == "add" else -constant


def _empty_linear(weight: Tensor) -> nn.Module:
    return nn.Linear(weight.shape[1], weight.shape[0], device="meta")


def _empty_conv(function: str, weight: Tensor, options: dict[str, Any]) -> nn.Module:
    rows, per_group, *kernel = weight.shape
    rank, columns = len(kernel), per_group * options.get("groups", 1)
    options = {
        name: (tuple(value) * rank)[:rank] if isinstance(value, (list, tuple)) else value
        for name, value in options.items()
    }
    if "transpose" in function:
        return getattr(nn, f"ConvTranspose{rank}d")(rows, columns, tuple(kernel), **options, device="meta")
    return getattr(nn, f"Conv{rank}d")(columns, rows, tuple(kernel), **options, device="meta")
