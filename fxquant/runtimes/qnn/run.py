"""Loads a file on Qualcomm's HTP, which onnxruntime-qnn emulates on x86."""

from collections.abc import Callable, Mapping
from typing import Any

_ONLY_FATAL_ERRORS = 4


def load(path: str, sizes: Mapping[str, int]) -> Callable[..., Any]:
    """No node may fall back to the CPU. `sizes` fixes the dynamic dimensions."""
    import onnxruntime
    import onnxruntime_qnn as plugin

    def devices() -> list[Any]:
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.EP_NAME]

    if not devices():
        onnxruntime.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_ERRORS
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for label, size in sizes.items():
        options.add_free_dimension_override_by_name(label, size)
    settings = {"backend_path": plugin.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    options.add_provider_for_devices(devices(), settings)
    session = onnxruntime.InferenceSession(path, options, enable_fallback=False)
    names = [port.name for port in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))
