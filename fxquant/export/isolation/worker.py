"""The process in which runtimes load and run files. It is started by its path, since importing fxquant takes seconds.

Each loader imports its own runtime, and returns a function that runs the file.
"""

import os
import pickle
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_IDLE_SECONDS = 60  # after which a worker that holds no file gives its memory back


def _as_function(session: Any) -> Callable[..., Any]:
    names = [port.name for port in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def load_in_onnxruntime(path: str, fuses: bool) -> Callable[..., Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not fuses:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _as_function(onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]))


def load_in_qnn(path: str, sizes: Mapping[str, int]) -> Callable[..., Any]:
    """With no fallback to the CPU. `sizes` fixes the dynamic dimensions."""
    import onnxruntime
    import onnxruntime_qnn as plugin

    def devices() -> list[Any]:
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.EP_NAME]

    if not devices():
        onnxruntime.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for label, size in sizes.items():
        options.add_free_dimension_override_by_name(label, size)
    settings = {"backend_path": plugin.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    options.add_provider_for_devices(devices(), settings)
    return _as_function(onnxruntime.InferenceSession(path, options, enable_fallback=False))


def load_in_openvino(path: str) -> Callable[..., Any]:
    os.environ["CI"] = "true"  # or importing OpenVINO would report to its makers
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    request = compiled.create_infer_request()

    def run(arrays: list[Any]) -> list[Any]:
        request.start_async(arrays)  # on a single thread, `infer` swallows every error
        request.wait()
        return [tensor.data for tensor in request.output_tensors]

    return run


def load_in_litert(content: bytes, resolver: str) -> Callable[..., Any]:
    """The function takes the inputs by their index in the file, and returns the tensors whose indices are `wanted`."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType[resolver]
    interpreter = Interpreter(model_content=content, num_threads=1, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()

    def run(inputs: Mapping[int, Any], wanted: Iterable[int]) -> dict[int, Any]:
        for index, array in inputs.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return {index: inputs[index] if index in inputs else interpreter.get_tensor(index) for index in wanted}

    return run


def load_in_executorch(content: bytes) -> Callable[..., Any]:
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(content)
    method = program.load_method("forward")

    def run(tensors: list[Any], keeps_alive: Any = program) -> list[Any]:
        return [y.clone() for y in method.execute([x.contiguous() for x in tensors])]

    return run


def load_package(path: str) -> Callable[..., Any]:
    from torch import _inductor

    loaded = _inductor.aoti_load_package(path)
    return lambda tensors: loaded(*tensors)


def serve() -> None:
    """Answers each request with an error's text or None, and a result."""
    requests, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a runtime prints must not mix with the answers
    files: dict[int, Callable[..., Any]] = {}
    while True:
        timer = threading.Timer(_IDLE_SECONDS, os._exit, [0])
        if not files:
            timer.start()
        if not requests.peek(1):
            os._exit(0)
        timer.cancel()
        pickle.dump(_answer(files, *pickle.load(requests)), answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


def _answer(files: dict[int, Callable[..., Any]], action: str, key: int, arguments: Any) -> tuple[str | None, Any]:
    try:
        if action == "run":
            return None, files[key](*arguments)
        if action == "close":
            files.pop(key, None)
        else:
            files[key] = globals()[action](*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}", None
    return None, None


if __name__ == "__main__":
    serve()
