"""Names a block in the words of the user's model."""

from collections.abc import Sequence


def block_name(layers: Sequence[str], all_layers: Sequence[str]) -> str:
    """The module that holds just these layers, such as `layer1.0`, or else the first and the last, as `a..b`."""
    if len(layers) <= 1:
        return "".join(layers)
    parent = layers[0]
    while parent := parent.rpartition(".")[0]:
        if {name for name in all_layers if name.startswith(f"{parent}.")} == set(layers):
            return parent
    return f"{layers[0]}..{layers[-1]}"
