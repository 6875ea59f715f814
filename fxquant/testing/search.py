"""The seeded search behind `check_pass` and `check_export`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity, settings
from hypothesis import strategies as st

from fxquant.testing.network import Network


class Failure(NamedTuple):
    example: Any
    error: Exception


def quiet_settings(max_examples: int, shrink: bool) -> settings:
    """The settings of a search that prints nothing, stores nothing and is never too slow."""
    return settings(
        max_examples=max_examples,
        deadline=None,
        database=None,
        verbosity=Verbosity.quiet,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
    )


def model_and_inputs(example: Any) -> tuple[Any, Any]:
    """An example is a `Network` or already such a pair."""
    return (example.model, example.inputs) if isinstance(example, Network) else example


def find_failure(
    check: Callable[[Any], None], examples: st.SearchStrategy[Any], max_examples: int, seed: int, shrink: bool
) -> Failure | None:
    """The simplest example found on which `check` raises an error. The error gets the attribute `example` too."""
    __tracebackhide__ = True
    failures: list[Failure] = []
    # Many choices lead to the same source, most of all while shrinking, and a check costs far more than a draw.
    errors: dict[str, Exception | None] = {}

    def error_of(example: Any) -> Exception | None:
        try:
            check(example)
        except hypothesis.errors.UnsatisfiedAssumption:
            raise
        except Exception as error:
            return error
        return None

    @hypothesis.seed(seed)
    @quiet_settings(max_examples, shrink)
    @hypothesis.given(examples)
    def holds(example: Any) -> None:
        if not isinstance(example, Network):
            error = error_of(example)
        elif example.source in errors:
            error = errors[example.source]
        elif failures and _is_longer(example, failures[-1].example):
            return
        else:
            error = errors[example.source] = error_of(example)
        if error is not None:
            failures.append(Failure(example, error))
            raise error

    try:
        holds()
    except Exception:
        if not failures:
            raise
    if not failures:
        return None
    simplest = failures[-1]
    simplest.error.example = simplest.example  # type: ignore[attr-defined]
    return simplest


def _is_longer(network: Network, other: Any) -> bool:
    """Hypothesis counts a network as simpler if it took fewer choices, even if it has more layers."""
    return isinstance(other, Network) and network.source.count("\n") > other.source.count("\n")
