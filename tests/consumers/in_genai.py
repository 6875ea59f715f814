"""Runs folders in onnxruntime-genai. It prints JSON."""

import json
import sys

import onnxruntime_genai as genai


def run(case):
    model = genai.Model(case["folder"])
    options = genai.GeneratorParams(model)
    options.set_search_options(batch_size=len(case["texts"]), do_sample=False)
    generator = genai.Generator(model, options)
    generator.append_tokens(genai.Tokenizer(model).encode_batch(case["texts"]))
    steps = []
    for _ in range(case["steps"]):
        steps.append(generator.get_logits()[:, -1].tolist())
        generator.generate_next_token()
    return {"steps": steps}


print(json.dumps({name: run(case) for name, case in json.load(sys.stdin).items()}))
