"""Runs folders in Optimum and sentence-transformers, which need an older transformers. It prints JSON."""

import json
import sys

import numpy as np
import transformers
from optimum import onnxruntime as optimum
from PIL import Image
from sentence_transformers import SentenceTransformer

CLASSES = {
    "causal": optimum.ORTModelForCausalLM,
    "text": optimum.ORTModelForSeq2SeqLM,
    "sound": optimum.ORTModelForSpeechSeq2Seq,
    "picture": optimum.ORTModelForVision2Seq,
    "classifier": optimum.ORTModelForImageClassification,
}


def inputs_of(case):
    if "picture" in case:
        processor = transformers.AutoImageProcessor.from_pretrained(case["folder"], use_fast=False)
        return processor(Image.open(case["picture"]), return_tensors="pt")
    if "sound" in case:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(case["folder"])
        return extractor(np.array(case["sound"]), sampling_rate=extractor.sampling_rate, return_tensors="pt")
    side = "left" if case["kind"] == "causal" else "right"
    tokenizer = transformers.AutoTokenizer.from_pretrained(case["folder"], padding_side=side)
    return tokenizer(case["texts"], padding=True, return_tensors="pt")


def run(case):
    if case["kind"] == "embedder":
        model = SentenceTransformer(case["folder"], backend="onnx", model_kwargs={"export": False})
        return {"values": model.encode(case["texts"]).tolist()}
    model = CLASSES[case["kind"]].from_pretrained(case["folder"])
    if case["kind"] == "classifier":
        return {"values": model(**inputs_of(case)).logits.tolist()}
    steps = []

    def record(_, logits):
        steps.append(logits.tolist())
        return logits

    model.generate(**inputs_of(case), max_new_tokens=case["steps"], do_sample=False, logits_processor=[record])
    return {"steps": steps}


print(json.dumps({name: run(case) for name, case in json.load(sys.stdin).items()}))
