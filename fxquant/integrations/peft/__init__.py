"""Adapters of Hugging Face's PEFT, such as LoRA. `merging.py` adds them to the weights that they adapt."""
