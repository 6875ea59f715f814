"""Turns functional convs, Linears and norms into module calls, so that later passes see one spelling."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.graph import nodes
from fxquant.graph.analysis import ancestors, constant_value, is_mode_flag, readers, target_name
from fxquant.graph.editing import Editor
from fxquant.graph.module import fetch, join, shallow_copy
from fxquant.graph.ops import Op, ops

_CONV = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
_NORM = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
_ARITHMETIC = ("mul", "add", "sub", "div")


class Lifter:
    def __init__(self, editor: Editor, constants: set[fx.Node]) -> None:
        self.editor, self.graph, self.constants = editor, editor.graph, constants
        self._targets: dict[Any, str] = {}
        self._counted: set[str] = set()
        self._norm_paths = {path for path, module in self.graph.named_modules() if hasattr(module, "running_var")}

    def run(self) -> None:
        for op in ops(self.graph):
            if op.kind == "conv" and op.module is not None and op.module.transposed:
                self._crop_to_output_size(op)
            if op.module is not None or op.node in self.constants or op.node._erased:
                continue
            if op.is_layer:
                names = _TRANSPOSED if "transpose" in target_name(op.node) else _CONV
                self._lift_layer(op, dict(zip(names, op.node.args, strict=False)) | op.node.kwargs)
            elif op.kind == "matmul" and not op.node.kwargs:
                self._lift_layer(op, dict(zip(("input", "weight"), op.node.args, strict=True)))
            elif op.spelling is torch.addmm and not op.node.kwargs:
                self._lift_layer(op, dict(zip(("bias", "input", "weight"), op.node.args, strict=True)))
            elif op.kind == "batch_norm":
                self._lift_norm(op, dict(zip(_NORM, op.node.args, strict=False)) | op.node.kwargs)
            elif op.kind in _ARITHMETIC:
                self._lift_arithmetic_norm(op)
        for node in self.graph.graph.find_nodes(op="call_function", target=nodes.when_training):
            if node.args[2].target in self._counted:  # the new module counts its own batches
                self.graph.graph.erase_node(node)
        for node in sorted(self.constants, reverse=True):
            if not node.users:
                self.graph.graph.erase_node(node)

    def _are_constant(self, arguments: Any) -> bool:
        found: list[fx.Node] = []
        fx.node.map_arg(arguments, found.append)
        return self.constants.issuperset(found)

    def _tensor_paths(self, node: fx.Node) -> list[str]:
        paths = []
        for source in (Op(self.graph, source) for source in ancestors(node)):
            if source.module is not None:
                paths += [path for path, _ in source.module.named_parameters(source.path)]
            elif source.node.op == "get_attr":
                paths.append(str(source.node.target))
        return [path for path in paths if fetch(self.graph, path).numel()]

    def _swap(self, op: Op, x: fx.Node, key: Any, path: str, build: Callable[[], nn.Module]) -> fx.Node:
        if key not in self._targets:
            self._targets[key] = self.editor.add(build(), path)
        call = self.editor.call(self._targets[key], (x,), like=op.node, before=op.node)
        op.node.replace_all_uses_with(call)
        self.graph.graph.erase_node(op.node)
        return call

    def _crop_to_output_size(self, op: Op) -> None:
        """`conv(x, output_size)` picks an output padding at run time. Pad the most that it can, and crop."""
        x, size = op.operands[0], (*op.node.args[1:], op.node.kwargs.get("output_size"))[0]
        size = size.args[0] if isinstance(size, fx.Node) and size.target is torch.Size else size
        if size is None:
            op.node.args, op.node.kwargs = (x,), {}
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
        if not self._are_constant(arguments.get("groups")):  # with a fixed weight, only one value can be meant
            arguments["groups"] = x.meta["shape"][-1 - len(kernel)] // per_group
        if self._are_constant(padding := arguments.get("padding")):
            return x
        widths = list(padding) if isinstance(padding, (list, tuple)) else [padding] * len(kernel)
        arguments["padding"] = 0
        with self.graph.graph.inserting_before(op.node):
            return self.graph.graph.call_function(nn.functional.pad, (x, [w for w in widths[::-1] for _ in range(2)]))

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
        is_product = not op.is_layer
        is_real = isinstance(weight, Tensor) and weight.is_floating_point()
        if not is_real or (op.kind != "conv" and weight.dim() != 2):
            return
        if is_product and not learned:  # a fixed transform, such as a DCT, is no layer
            return
        weight = weight.detach().t() if is_product else weight
        if op.kind != "conv" and bias is not None and bias.shape != weight.shape[:1]:
            return
        trains = any(fetch(self.graph, path).requires_grad for path in learned)

        def build() -> nn.Module:
            module = _empty_conv(target_name(op.node), weight, values) if op.kind == "conv" else _empty_linear(weight)
            for name, value in {"weight": weight, "bias": bias}.items():
                is_ready = value is None or isinstance(value, nn.Parameter)
                setattr(module, name, value if is_ready else nn.Parameter(value.detach().contiguous().clone(), trains))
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
        tensors = [values.get(name) for name in _NORM[1:5]]

        def build() -> nn.Module:
            frozen = nodes.FrozenBatchNorm(*tensors, values.get("eps", 1e-5))  # type: ignore[call-arg]
            if not follows_mode:
                return frozen
            cls = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(len(op.shape or ()), nn.BatchNorm1d)
            norm = cls(len(frozen.running_mean), frozen.eps, values.get("momentum", 0.1), affine=False)
            norm.to(frozen.running_mean.device)
            norm._parameters = frozen._parameters
            norm._buffers.update(frozen._buffers)
            norm.affine = frozen.weight is not None
            self._counted.add(join(path, "num_batches_tracked"))
            return norm

        self._swap(op, x, (repr(arguments), len(op.shape or ())), path or op.path, build)

    def _step(self, op: Op, x: fx.Node) -> Tensor | None:
        """The per-channel constant that `op` combines with `x`, if that is all it does."""
        if op.kind not in _ARITHMETIC or op.node.kwargs or op.node.meta.get("writes") or len(op.operands) != 2:
            return None
        left, right = op.operands[::-1] if op.kind in ("add", "mul") and op.operands[1] is x else op.operands
        shape = op.shape or ()
        if left is not x or right not in self.constants or len(shape) < 2 or shape != x.meta.get("shape"):
            return None
        constant = constant_value(self.graph, right)
        along_channels = (1, shape[1], *[1] * (len(shape) - 2))
        is_per_channel = (
            isinstance(constant, Tensor) and (1,) * (len(shape) - constant.dim()) + constant.shape == along_channels
        )
        return constant.detach().flatten() if is_per_channel and constant.dtype == op.node.meta["dtype"] else None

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
        while op.node.meta.get("owner") == owner and (constant := self._step(op, source)) is not None:
            factor = {"mul": constant, "div": 1 / constant}.get(op.kind, torch.ones_like(constant))
            scale, shift = scale * factor, shift * factor + {"add": constant, "sub": -constant}.get(op.kind, 0)
            chain.append(op)
            if len(readers(op.node)) != 1:
                break
            op, source = op.at(readers(op.node)[0]), op.node
        if chain:
            eps = 2.0**-10  # torch wants it positive; this one leaves the variance exact in any dtype
            norm = nodes.FrozenBatchNorm(torch.zeros_like(scale), torch.full_like(scale, 1 - eps), scale, shift, eps)
            self._swap(chain[-1], x, chain[0].node, owner, lambda: norm)
            for earlier in reversed(chain[:-1]):
                earlier.node.replace_all_uses_with(x)  # only readers of its size are left
                self.graph.graph.erase_node(earlier.node)


def _empty_linear(weight: Tensor) -> nn.Module:
    return nn.Linear(weight.shape[1], weight.shape[0], device="meta")


def _empty_conv(function: str, weight: Tensor, options: dict[str, Any]) -> nn.Module:
    rank, groups = weight.dim() - 2, options.get("groups", 1)
    channels = (weight.shape[1] * groups, weight.shape[0])
    options = {
        name: (tuple(value) * rank)[:rank] if isinstance(value, (list, tuple)) else value
        for name, value in options.items()
    }
    is_transposed = "transpose" in function
    cls = getattr(nn, f"ConvTranspose{rank}d" if is_transposed else f"Conv{rank}d")
    return cls(*(channels[::-1] if is_transposed else channels), tuple(weight.shape[2:]), **options, device="meta")
