"""`patched` leaves no trace on its owner."""

import types

import pytest

from fxquant.internals.patching import patched


class Base:
    @staticmethod
    def value():
        return "base"


class Derived(Base):
    pass


@pytest.mark.parametrize("owner", [Base, Derived, Derived(), types.ModuleType("empty")])
def test_the_owner_is_as_before_even_after_an_error(owner):
    before = dict(vars(owner))
    with pytest.raises(KeyError), patched(owner, "value", "new"):
        assert owner.value == "new"
        raise KeyError
    assert dict(vars(owner)) == before
