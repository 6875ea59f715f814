"""Language models of Hugging Face's transformers.

Read `fallback.py` first. It gives a student the model's `generate`. `kv_cache.py` builds on that to export one ONNX
file for the prompt and for each later token.
"""
