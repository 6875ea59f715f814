"""Tiny models of transformers, built from a config."""

import string

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

_SIZES = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}


def _lively(model):
    """As they are initialized, the blocks add next to nothing, and a wrong one would not show."""
    for name, weight in model.named_parameters():
        weight.data = weight.data * 6 if weight.dim() == 2 and "emb" not in name else weight.data
        weight.data = weight.data * (torch.rand_like(weight) + 0.5) if weight.dim() == 1 else weight.data
    return model.eval()


def llama(layers=1, **options):
    options = {"num_key_value_heads": 2, "tie_word_embeddings": True} | options
    return _lively(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SIZES, num_hidden_layers=layers, **options))
    )


def gpt2(layers=1):
    sizes = {"n_embd": 32, "n_layer": layers, "n_head": 4, "n_positions": 160, "bos_token_id": 0, "eos_token_id": 0}
    return _lively(transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=300, **sizes)))


def gemma():
    """Its embedding is a subclass, its norms add one to their gain, and it attends to a window."""
    config = transformers.Gemma2Config(
        **_SIZES, num_hidden_layers=2, num_key_value_heads=2, head_dim=8, sliding_window=4
    )
    return _lively(transformers.Gemma2ForCausalLM(config))


def bert():
    return _lively(transformers.BertModel(transformers.BertConfig(**_SIZES, num_hidden_layers=1)))


def word_tokenizer(single="$A", **options):
    """Its words are "_" and the letters."""
    vocabulary = {word: index for index, word in enumerate("_" + string.ascii_letters)}
    words = Tokenizer(models.WordLevel(vocabulary, "_"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(single, "$A $B:1", [("Z", vocabulary["Z"])])
    options = {"model_input_names": ["input_ids", "attention_mask"]} | options
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options)


def token_batches(count=2, **more):
    return [{"input_ids": torch.randint(1, 300, (16, 12))} | more for _ in range(count)]
