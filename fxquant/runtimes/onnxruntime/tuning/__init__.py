"""Rewrites of a Q/DQ graph that change no value, and that steer ONNX Runtime on a CPU to its faster kernels.

Each file holds the rewrites for one kind of layer, and says why they pay. `CPU_TUNINGS` lists them in the order in
which they run. gates.py is the shortest to read first.
"""

from fxquant.export.onnx.gathers import gather_codes
from fxquant.runtimes.onnxruntime.experts import route_tokens
from fxquant.runtimes.onnxruntime.tuning.channels import widen_depthwise_convs
from fxquant.runtimes.onnxruntime.tuning.concats import requantize_before_concats
from fxquant.runtimes.onnxruntime.tuning.depthwise import join_pixels_of_gains, pad_depthwise_convs
from fxquant.runtimes.onnxruntime.tuning.gates import tile_pooled_gates
from fxquant.runtimes.onnxruntime.tuning.heads import share_repeated_heads
from fxquant.runtimes.onnxruntime.tuning.norms import divide_by_roots, keep_norms_unfused
from fxquant.runtimes.onnxruntime.tuning.rotary import drop_idle_reshapes, fuse_rotary_embeddings
from fxquant.runtimes.onnxruntime.tuning.stems import stack_stem_rows
from fxquant.runtimes.onnxruntime.tuning.storage import store_groups_compactly
from fxquant.runtimes.onnxruntime.tuning.upsampling import gather_upsampled_pixels

CPU_TUNINGS = (
    widen_depthwise_convs,
    tile_pooled_gates,
    requantize_before_concats,
    gather_upsampled_pixels,
    pad_depthwise_convs,
    join_pixels_of_gains,
    stack_stem_rows,
    keep_norms_unfused,
    divide_by_roots,
    fuse_rotary_embeddings,
    drop_idle_reshapes,
    share_repeated_heads,
    gather_codes,
    route_tokens,
    store_groups_compactly,
)
