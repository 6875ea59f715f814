"""usage: run.py MODEL INPUT OUTPUT. Runs on the emulated CPU, which has only NumPy and ONNX Runtime."""

import platform
import sys

import numpy as np
import onnxruntime

model, given, result = sys.argv[1:]
assert platform.machine() == "aarch64"
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
options.optimized_model_filepath = f"{result}.onnx"
session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
np.save(result, session.run(None, {session.get_inputs()[0].name: np.load(given)})[0])
