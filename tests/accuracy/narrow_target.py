"""A target on which a repair has nothing to widen to."""

from dataclasses import replace

from fxquant.targets import LITERT

ONLY_INT8 = replace(LITERT, kernels={kind: kernels[:1] for kind, kernels in LITERT.kernels.items()}, widens_ops=False)
