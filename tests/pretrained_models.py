"""Tiny models of transformers, saved with a tokenizer or a processor as the hub's models are."""

import json
import string

import tokenizers
import torch
import transformers
from text_models import _lively, bert, llama

_SIZES = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
_SIZES |= {"vocab_size": 300, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_PICTURES = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}
_PICTURES |= {"image_size": 32, "patch_size": 8}
TEXTS = ["the quick brown fox jumps over the lazy dog", "a short one"]


def tokenizer():
    """A byte-level BPE without merges, which every tool can read."""
    words = ["<pad>", "<s>", "</s>", "<unk>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    words += [first + second for first in "ab" for second in string.ascii_lowercase][: 300 - len(words)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=64, model_input_names=["input_ids", "attention_mask"], **special
    )


def t5():
    """Its heads are narrower than the config's other sizes suggest, as those of Flan-T5 are."""
    config = transformers.T5Config(vocab_size=300, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=2, **_TOKENS)
    return transformers.T5ForConditionalGeneration(config).eval()


def bart():
    config = transformers.BartConfig(**_SIZES, **_TOKENS, max_position_embeddings=64, forced_eos_token_id=None)
    return _lively(transformers.BartForConditionalGeneration(config))


def whisper(layers=2):
    """It hears one second."""
    unsuppressed = {"suppress_tokens": None, "begin_suppress_tokens": None}
    positions = {"max_source_positions": 50, "max_target_positions": 24}
    config = transformers.WhisperConfig(**_SIZES | {"decoder_layers": layers}, **_TOKENS, **positions, **unsuppressed)
    model = _lively(transformers.WhisperForConditionalGeneration(config))
    for conv in (model.model.encoder.conv1, model.model.encoder.conv2):  # The positions would drown the sound.
        conv.weight.data *= 6
    return model


def trocr():
    sizes = {name: size for name, size in _SIZES.items() if "encoder" not in name}
    decoder = transformers.TrOCRConfig(**sizes, **_TOKENS, max_position_embeddings=24)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**_PICTURES), decoder, **_TOKENS
    )
    return _lively(transformers.VisionEncoderDecoderModel(config))


def vit():
    return _lively(transformers.ViTForImageClassification(transformers.ViTConfig(**_PICTURES, num_labels=5)))


def preprocessors_of(model):
    found = [tokenizer()] if model.main_input_name == "input_ids" or model.can_generate() else []
    if model.main_input_name == "pixel_values":
        found.append(transformers.ViTImageProcessor(size={"height": 32, "width": 32}))
    if model.main_input_name == "input_features":
        found.append(transformers.WhisperFeatureExtractor(chunk_length=1))
    return found


def saved(model, folder):
    """The model as it is loaded from `folder` again."""
    for part in (model, *preprocessors_of(model)):
        part.save_pretrained(folder)
    return type(model).from_pretrained(folder).eval()


def saved_embedder(folder):
    """A model of sentence-transformers that pools its first token, which is not that library's default."""
    model = saved(bert(), folder)
    steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(steps.items())
    ]
    pooling = {"word_embedding_dimension": 32, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling").mkdir()
    files = {"modules.json": modules, "1_Pooling/config.json": pooling}
    for name, content in (files | {"sentence_bert_config.json": {"max_seq_length": 48}}).items():
        (folder / name).write_text(json.dumps(content))
    return model


def causal():
    return llama(pad_token_id=0, max_position_embeddings=64)


def example_for(model, rows=8):
    shapes = {"pixel_values": (3, 32, 32), "input_features": (80, 100)}
    if model.main_input_name in shapes:
        example = {model.main_input_name: torch.randn(rows, *shapes[model.main_input_name])}
    else:
        example = {"input_ids": torch.randint(4, 300, (rows, 12)), "attention_mask": torch.ones(rows, 12).long()}
    if model.config.is_encoder_decoder:
        example |= {"decoder_input_ids": torch.randint(4, 300, (rows, 6)), "use_cache": False}
    return example
