"""The token that fills a batch of texts. The tokenizers of many decoders have none."""

from typing import Any

from fxquant.errors import ConfigError
from fxquant.tracing.source_lines import warn


def agree_on_padding(model: Any, tokenizer: Any, name: str) -> None:
    """Make the tokenizer pad with the token that the model takes for padding.

    A decoder that classifies reads its last token that is not `config.pad_token_id`, whatever the mask says.
    """
    config = model.config.get_text_config()
    reads_last_token = type(model).__name__.endswith("ForSequenceClassification") and hasattr(model, "score")
    own = getattr(config, "pad_token_id", None)
    if tokenizer.pad_token_id is not None and (own == tokenizer.pad_token_id or not reads_last_token):
        return
    if own is None or not 0 <= own < len(tokenizer):
        own = _spare_token(tokenizer, name, reads_last_token)
        config.pad_token_id = model.config.pad_token_id = own
    if tokenizer.pad_token_id == own:
        return
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(own)
    if reads_last_token:
        warn(f"pad each batch with `{tokenizer.pad_token}` (id {own}), as the file reads the last other token")


def _spare_token(tokenizer: Any, name: str, reads_last_token: bool) -> int:
    """A token that ends every text cannot serve, if the model would then take that end for padding."""
    ending = tokenizer("a")["input_ids"][-1] if reads_last_token else None
    is_appended = reads_last_token and tokenizer("a", add_special_tokens=False)["input_ids"][-1:] != [ending]
    for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.unk_token_id):
        if token is not None and not (is_appended and token == ending):
            return int(token)
    raise ConfigError(f"the tokenizer of `{name}` has no token to pad with; set its pad_token, and save it again")
