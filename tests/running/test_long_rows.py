from types import SimpleNamespace

import pytest
from torch import nn

from fxquant.running.long_rows import long_row_length


def model_with(embedding_rows, **config):
    model = nn.Sequential(nn.Embedding(embedding_rows, 1))
    model.config = SimpleNamespace(**config)
    return model


@pytest.mark.parametrize(
    ("model", "limits", "length"),
    [
        (model_with(2050, max_position_embeddings=2048), {"tokens_in_data": 100}, 2048),
        (model_with(2048, max_position_embeddings=2048), {"most_tokens": 512}, 512),
        (model_with(8192, max_position_embeddings=8192, alibi=False), {}, 4096),
        (model_with(2048, max_position_embeddings=2048, rope_theta=1e4), {}, 1024),  # This embedding is of tokens.
        (model_with(300, max_position_embeddings=2048), {"tokens_in_data": 1003}, 250),
        (model_with(300), {}, 1024),
    ],
)
def test_a_long_row_reaches_all_learned_positions_and_fewer_relative_ones(model, limits, length):
    assert long_row_length(model, **limits) == length
