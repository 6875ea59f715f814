"""Formats 2 to 4 hold strings where the present one holds their digests."""

import ast
import re
from typing import Any

from torch import nn

from fxquant.graph.trees import digest_of

# Quotes within the name of a class, of a member of an enum or of a device enclose no string of the user's.
_QUOTED = re.compile(r"""<[^<>]*>|device\([^()]*\)|(?P<text>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")


def upgrade(records: list[dict[str, Any]]) -> None:
    for record in records:
        if record.get("origin"):  # These formats stored attributes such as `type`, which a file may not set.
            fields = record.get("fields", {})
            record["fields"] = {name: value for name, value in fields.items() if not hasattr(nn.Module, name)}
        for _, _, target, args, *_ in record.get("graph", ()):
            if target == "fxquant.unpack" and isinstance(args[1], str):
                args[1] = _QUOTED.sub(_as_digest, args[1])


def _as_digest(found: re.Match[str]) -> str:
    return repr(digest_of(ast.literal_eval(found["text"]))) if found["text"] else found[0]
