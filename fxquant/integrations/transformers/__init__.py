"""Models of Hugging Face's transformers.

Read `fallback.py` first. It gives a student the model's `generate`. `python_job.py` builds on that to export calls
with a cache: `kv_cache.py` for a causal model, and `encoder_decoder.py` for a model with an encoder. `folder.py` puts
the files into a folder, with the configs and the tokenizer.
"""
