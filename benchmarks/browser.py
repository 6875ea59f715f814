"""Each precision in ONNX Runtime's WebAssembly build, which is what a browser runs on its CPU.

`make test-consumers` installs that build with transformers.js, and Node runs it.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import torch
from tabulate import tabulate
from torch import nn

import fxquant as fq

PRECISIONS = ("float", "w8a8", "w8a8-dynamic", "w8a8-dynamic-token", "w8g32", "w4g32")
WIDTH = 1024
TOKENS = (1, 128)
# It prints the least milliseconds of each file at each number of tokens. The files take turns.
TIMER = """
const ort = require("onnxruntime-web");
ort.env.wasm.numThreads = 1;
const { files, tokens, width } = JSON.parse(require("fs").readFileSync(0, "utf8"));

async function milliseconds(session, x) {
  const started = process.cpuUsage();
  await session.run({ x });
  const { user, system } = process.cpuUsage(started);
  return (user + system) / 1000;
}

(async () => {
  const sessions = [];
  for (const file of files) sessions.push(await ort.InferenceSession.create(file, { executionProviders: ["wasm"] }));
  const rows = files.map(() => tokens.map(() => Infinity));
  for (let round = 0; round < 25; round++) {
    for (const [column, count] of tokens.entries()) {
      const x = new ort.Tensor(Float32Array.from({ length: count * width }, Math.random), [1, count, width]);
      for (const [row, session] of sessions.entries()) {
        rows[row][column] = Math.min(rows[row][column], await milliseconds(session, x));
      }
    }
  }
  console.log(JSON.stringify(rows));
})();
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packages", type=Path, default=Path("build/consumers/transformers.js"))
    options = parser.parse_args()
    torch.manual_seed(0)
    model = nn.Sequential(*(each for _ in range(3) for each in (nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)))).eval()
    x = torch.randn(8, 16, WIDTH)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{precision}.onnx") for precision in PRECISIONS]
        for precision, file in zip(PRECISIONS, files, strict=True):
            if precision == "float":
                student = fq.capture(model, x)
            else:
                data = [x] if precision == "w8a8" else None
                student = fq.quantize(model, x, data, precision, overrides={nn.Linear: precision}, min_snr_db=None)
            fq.export_onnx(student, x[:2], file, input_names=["x"], free_dims={"x": {1: "length"}})
        given = json.dumps({"files": list(map(str, files)), "tokens": TOKENS, "width": WIDTH})
        printed = subprocess.check_output(["node", "-e", TIMER], input=given, cwd=options.packages, text=True)
        rows = zip(PRECISIONS, files, json.loads(printed), strict=True)
        table = [[precision, file.stat().st_size / 1e6, *times] for precision, file, times in rows]
    print(tabulate(table, ["precision", "MB", *(f"ms for {count}" for count in TOKENS)], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
