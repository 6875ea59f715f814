"""The public functions that write files. Each imports its runtime when it is called."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fxquant.errors import ConfigError, ExportError
from fxquant.export.folders import staged_folder
from fxquant.export.interface import FreeDims
from fxquant.export.job import require_captured
from fxquant.export.lengths import text_lengths
from fxquant.export.runtime import Runtime
from fxquant.graph.calls import Call
from fxquant.graph.info import info_of
from fxquant.graph.state import isolated
from fxquant.runtimes import catalog
from fxquant.targets import Target
from fxquant.tracing.source_lines import warn


def export_file(
    student: fx.GraphModule,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    free_dims: FreeDims | None = None,
    free_batch: bool = True,
    verify: bool = True,
) -> Path:
    """Write the kind of file that the student's target names, and verify it. Returns the path.

    The target may name a `Runtime` of your own. If it names no runtime, the file is ONNX. The arguments are those of
    `export_onnx`.
    """
    return _export(
        catalog.runtime_for(_target_of(student)),
        student,
        example_inputs,
        path,
        input_names=input_names,
        output_names=output_names,
        free_dims=free_dims,
        free_batch=free_batch,
        verify=verify,
    )


def export_onnx(
    student: fx.GraphModule,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    free_dims: FreeDims | None = None,
    free_batch: bool = True,
    verify: bool = True,
    kv_cache: bool = False,
    last_logits: bool = False,
    float16: bool = False,
) -> Path:
    """Write a student, or a captured float graph, as an ONNX file, and verify it. Returns the path.

    The file takes the tensors of `example_inputs` and returns the tensors of the result, both flattened in order.
    BatchNorm is folded. If the export fails, an existing file at `path` is left as it was.

    Args:
        student: the result of `quantize`, `fold_batchnorm` or `capture`.
        example_inputs: one call's inputs: a tensor, a tuple of arguments, or a dict of keyword arguments.
        path: the file to write.
        input_names: a name for each input tensor. The default is the names of the model's arguments.
        output_names: a name for each output tensor.
        free_dims: further dynamic dimensions by input name, such as `{"x": {2: "height", 3: "width"}}`. The
            default is the length of `input_ids` and of the inputs beside it, and `{}` fixes that too.
        free_batch: False fixes the batch size at the example's, and by default a text's length too.
        verify: run the file against the student, in the runtime that it is for, before it is moved into place.
        kv_cache: for a causal language model, give the file a KV cache, under Optimum's input and output names.
        last_logits: with `kv_cache`, compute only the logits of each row's last token, as generation needs no others.
        float16: for the target `"tensorrt"`, compute in float16 what stays unquantized, wherever that is safe.
    """
    reader = catalog.onnx_reader_for(_target_of(student))
    if float16:
        reader = reader.in_float16()
    if not kv_cache:
        if last_logits:
            raise ConfigError("last_logits=True needs kv_cache=True")
        return _export(
            reader,
            student,
            example_inputs,
            path,
            input_names=input_names,
            output_names=output_names,
            free_dims=free_dims,
            free_batch=free_batch,
            verify=verify,
        )

    from fxquant.integrations.transformers.kv_cache import KvCacheJob

    if input_names or output_names or free_dims:
        raise ConfigError("with kv_cache=True the names and the dynamic dimensions are preset; leave them out")
    with reader.staged(path) as draft, isolated(seed=0):
        reader.produce(KvCacheJob(student, example_inputs, last_logits), draft, verify)
    return Path(path)


def export_pretrained(
    student: fx.GraphModule,
    example_inputs: Any,
    folder: str | os.PathLike[str],
    tokenizer: Any = None,
    *,
    last_logits: bool = False,
    verify: bool = True,
) -> Path:
    """Write a student of a model of `transformers` as a folder of ONNX files and configs. Returns the folder.

    Optimum, sentence-transformers and transformers.js load the folder, and so does onnxruntime-genai for a causal
    model. The folder appears whole or not at all. The `Dense` steps of sentence-transformers are copied from where
    the model was loaded, so save and reload a model whose steps you have trained.

    Args:
        student: the result of `quantize` or `capture`.
        example_inputs: one call's inputs, such as the dict that the tokenizer returns.
        folder: a new or empty folder, or an earlier export. Files that you added to an earlier export are kept.
        tokenizer: a tokenizer, a processor, or the name or folder that has them. The default is the tokenizer
            that was saved with the model.
        last_logits: for a causal model, compute only the logits of each row's last token.
        verify: run each file against the student before the folder is moved into place.
    """
    from fxquant.integrations.transformers.folder import write_folder
    from fxquant.runtimes.onnxruntime.genai import add_genai_files

    student = require_captured(student)
    reader = catalog.onnx_reader_for(_target_of(student))
    reader.require_package()
    with staged_folder(folder) as draft, isolated(seed=0):
        for_genai = functools.partial(add_genai_files, draft, reader=reader, student=student)
        write_folder(student, Call.of(example_inputs), draft, tokenizer, reader, last_logits, verify, for_genai)
    return Path(folder)


def export_litert(
    student: fx.GraphModule,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    io_dtype: torch.dtype = torch.float32,
    channels_last: bool = True,
    all_integer: bool | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    verify: bool = True,
) -> Path:
    """Write a student of the target `"litert"` or `"litert-micro"` as a `.tflite` file. Returns the path.

    The file takes the tensors of `example_inputs`, at exactly their sizes, and returns those of the result, both
    flattened in order.

    Args:
        io_dtype: the file's type for float inputs and outputs. An NPU needs `torch.int8` or `torch.int16`.
        channels_last: inputs and outputs with four axes are NHWC. All others keep torch's order.
        all_integer: whether 16-bit activations are int16 in the file. Otherwise they are float, which a CPU runs
            faster. By default they are float only if a repair added them and `io_dtype` is float.
        verify: run the file against the student, with XNNPACK and with the built-in kernels, before it is moved into
            place.
    """
    from fxquant.runtimes.litert.write import LiteRT

    runtime = LiteRT(io_dtype, channels_last, all_integer)
    return runtime.export(
        student, example_inputs, path, input_names=input_names, output_names=output_names, verify=verify
    )


def export_executorch(
    student: fx.GraphModule,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    free_dims: FreeDims | None = None,
    verify: bool = True,
) -> Path:
    """Write a student made with `target="executorch"` as a `.pte` file that runs on XNNPACK. Returns the path.

    Its method `forward` takes the tensors of `example_inputs`, at their sizes, and returns those of the result, both
    flattened in order.

    Args:
        free_dims: dynamic dimensions, each up to a bound, such as `{"x": {1: FreeDim("length", max=128)}}`.
        verify: run the file in ExecuTorch against the student before it is moved into place.
    """
    return catalog.built_in("executorch").export(student, example_inputs, path, free_dims=free_dims, verify=verify)


def export_torchscript(
    student: fx.GraphModule, example_inputs: Any, path: str | os.PathLike[str], *, verify: bool = True
) -> Path:
    """Write the student as TorchScript with integer weights, for `torch.jit.load` and libtorch. Returns the path.

    The file takes the same arguments as the model, and keeps its branches and loops.
    Sizes are dynamic, and a guard raises in the file as it does in the student.
    """
    return catalog.torch_files()["torchscript"].export(student, example_inputs, path, verify=verify)


def export_program(
    student: fx.GraphModule,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    free_dims: FreeDims | None = None,
    free_batch: bool = True,
    verify: bool = True,
) -> Path:
    """Write the student as a `.pt2` program with integer weights, for `torch.export.load`. Returns the path.

    The program takes the tensors of `example_inputs`, flattened in order, and returns one tensor or a flat tuple.
    The arguments are those of `export_onnx`.
    """
    runtime = catalog.torch_files()["program"]
    return _export(runtime, student, example_inputs, path, free_dims=free_dims, free_batch=free_batch, verify=verify)


def export_package(
    student: fx.GraphModule,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    free_dims: FreeDims | None = None,
    free_batch: bool = True,
    verify: bool = True,
) -> Path:
    """Compile the student for this CPU with AOTInductor, for `torch._inductor.aoti_load_package`. Returns the path.

    It needs a C++ compiler. Inputs, outputs and options are those of `export_program`.
    """
    runtime = catalog.torch_files()["package"]
    return _export(runtime, student, example_inputs, path, free_dims=free_dims, free_batch=free_batch, verify=verify)


def _export(
    runtime: Runtime, student: fx.GraphModule, example_inputs: Any, path: str | os.PathLike[str], **options: Any
) -> Path:
    """As `runtime.export`, but a text's length is dynamic unless the user has said which sizes are."""
    lengths: FreeDims = {}
    if options["free_dims"] is None and options["free_batch"] and runtime.has_dynamic_batch:
        lengths = text_lengths(require_captured(student), Call.of(example_inputs), options.get("input_names"))
    if not lengths:
        return runtime.export(student, example_inputs, path, **options)
    with_lengths: dict[str, Any] = options | {"free_dims": lengths}
    try:
        return runtime.export(student, example_inputs, path, **with_lengths)
    except ExportError as error:
        reason = str(error).partition("\n")[0]
    written = runtime.export(student, example_inputs, path, **options)
    warn(
        f"the file takes only texts of the example's length; pass free_dims={{}} to accept that. "
        f"At other lengths, {reason}"
    )
    return written


def _target_of(student: Any) -> Target | None:
    return info_of(require_captured(student)).target
