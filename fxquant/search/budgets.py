"""Spends a budget of bits or of noise, on the layers where a bit removes the most noise."""

import math
from collections.abc import Callable, Iterator

from fxquant.errors import ConfigError
from fxquant.graph.comparing import Noise
from fxquant.search.measuring import LayerNoise

_MOST_TRIALS = 4  # Each trial costs a whole `quantize`.
_CAUTION = 1.1  # A corrected prediction errs toward more noise, so that the next trial is likely to pass.

Widths = dict[str, int]
"""A weight width for each layer, by its name."""


def within_size(layers: dict[str, LayerNoise], bits: float) -> Widths:
    """The least noisy choice that has at most `bits` per weight on average."""
    weights = sum(layer.weights for layer in layers.values())
    chain = list(_upgrades(layers, bits * weights))
    fewest_bits = _total_bits(layers, chain[0])
    if fewest_bits > bits * weights:
        raise ConfigError(
            f"no choice that the target runs fits a budget of {bits} bits per weight: "
            f"the narrowest takes {fewest_bits / weights:.3g}"
        )
    return chain[-1]


def within_error(layers: dict[str, LayerNoise], allowed: float, noise_of: Callable[[Widths], float]) -> Widths:
    """Quantize for real at the predicted size, and correct the prediction by what comes out."""
    chain = list(_upgrades(layers, math.inf))
    predicted = [sum(layers[name].noises[width] for name, width in chosen.items()) for chosen in chain]
    untried = range(len(chain))  # All choices before these have failed, and the one after them has passed.
    passed = None
    correction = 1.0
    for _ in range(_MOST_TRIALS):
        if not untried:
            break
        likely = [index for index in untried if predicted[index] * correction <= allowed]
        index = likely[0] if likely else untried[(len(untried) - 1) // 2]
        noise = noise_of(chain[index])
        if noise <= allowed:
            passed = chain[index]
            untried = range(untried.start, index)
        else:
            untried = range(index + 1, untried.stop)
        correction = _CAUTION * noise / (predicted[index] or noise or 1)
    if passed is not None:
        return passed
    noise = noise_of(chain[-1])
    if noise <= allowed:
        return chain[-1]
    raise ConfigError(f"no choice meets the error budget snr_db: the widest gives {Noise(1, noise).decibels:.1f} dB")


def _upgrades(layers: dict[str, LayerNoise], most_bits: float) -> Iterator[Widths]:
    """From the narrowest widths on, take the step that removes the most noise per bit and still fits."""
    chosen = {name: min(layer.noises) for name, layer in layers.items()}
    while True:
        yield dict(chosen)
        free_bits = most_bits - _total_bits(layers, chosen)
        steps = []
        for name, layer in layers.items():
            for width, noise in layer.noises.items():
                cost = (width - chosen[name]) * layer.weights
                if 0 < cost <= free_bits:
                    steps.append(((layer.noises[chosen[name]] - noise) / cost, name, width))
        if not steps:
            return
        _, name, width = max(steps)
        chosen[name] = width


def _total_bits(layers: dict[str, LayerNoise], chosen: Widths) -> int:
    return sum(chosen[name] * layer.weights for name, layer in layers.items())
