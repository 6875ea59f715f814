"""The peak of memory while language models of two depths are quantized, with random weights and TinyLlama's widths."""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers
from tabulate import tabulate

import fxquant as fq


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def _measure(depth: int, precision: str) -> list[float]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    sizes |= {"vocab_size": 32_000}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=depth)).eval()
    weights, before, tokens = model.num_parameters() / 1e9, _peak(), torch.randint(32_000, (8, 32))
    fq.quantize(model, {"input_ids": tokens[:1, :8]}, [{"input_ids": tokens}], precision, min_snr_db=None)
    return [depth, weights, before, _peak(), _peak() - before - 2 * weights]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[1, 5])
    parser.add_argument("--precision", default="w8a8")
    options = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = [pool.submit(_measure, depth, options.precision).result() for depth in options.depths]
    headers = ("blocks", "billions of weights", "GB with the model", "peak GB", "of which work")
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
