"""Which axes of a model's inputs are lengths, by the names that Hugging Face's libraries give those inputs."""

from collections.abc import Sequence

from fxquant.export.interface import FreeDims, input_names_of
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.trees import tensors_in

# By the name of an input of token ids: the label of its length.
_LENGTH_LABELS = {"input_ids": "length", "decoder_input_ids": "decoder_length"}
_DECODER = "decoder_"


def text_lengths(student: Captured, example: Call, names: Sequence[str] | None = None) -> FreeDims:
    """The length of the token ids, and of each input that has a value for each token. Empty for any other model.

    The result uses the file's input `names`, if those are given.
    """
    own_names = input_names_of(student, example)
    if names is None or isinstance(names, str):
        names = own_names if names is None else [names]
    tensors = dict(zip(own_names, tensors_in(example), strict=True))
    found = {}
    for (own_name, x), name in zip(tensors.items(), names, strict=False):
        ids_name = "decoder_input_ids" if own_name.startswith(_DECODER) else "input_ids"
        ids = tensors.get(ids_name)
        if ids is not None and ids.dim() > 1 and x.shape == ids.shape:
            found[name] = {x.dim() - 1: _LENGTH_LABELS[ids_name]}
    return found
