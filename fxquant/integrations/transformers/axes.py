"""The dynamic axes that the tools of Hugging Face need: they pass each text, sound or picture at its own size."""

from torch import nn

from fxquant.export.interface import Interface
from fxquant.graph.calls import Call
from fxquant.graph.trees import tensors_in

MASK = "attention_mask"
_SOUNDS = ("input_values", "input_features")
_PICTURE_AXES = {"pixel_values": {2: "height", 3: "width"}, "pixel_mask": {1: "height", 2: "width"}}
_LONGER = 32  # A sound is tried at this many more frames, which is a multiple of the usual strides.


def dynamic_axes(model: nn.Module, example: Call, names: list[str], sizes_vary: bool) -> Interface:
    """The batch, and the length of texts and sounds. Pictures keep their size unless `sizes_vary`."""
    tensors = dict(zip(names, tensors_in(example), strict=True))
    free = {name: {0: "batch"} for name in names}
    interface = Interface(example, names, list(free.values()))
    if "input_ids" in tensors:
        for name, x in tensors.items():
            if x.shape == tensors["input_ids"].shape:
                free[name][1] = "length"
    if sizes_vary:
        for name in _PICTURE_AXES.keys() & tensors.keys():
            free[name] |= _PICTURE_AXES[name]
    for name in tensors.keys() & _SOUNDS:
        # Frames may come before or after the features, and some models take only one length.
        for axis in range(1, tensors[name].dim()):
            length = tensors[name].shape[axis]
            places = [(name, axis)]
            if MASK in tensors and tensors[MASK].shape[1] == length:
                places.append((MASK, 1))
            for each, place in places:
                free[each][place] = "frames"
            if interface.resized({"frames": length + _LONGER, "batch": 1}).is_accepted_by(model):
                break
            for each, place in places:
                del free[each][place]
    return interface
