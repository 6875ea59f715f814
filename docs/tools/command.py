"""Write the tables of options in docs/reference/command.md from the command's own parser."""

import argparse
import re
from collections import defaultdict
from pathlib import Path

from fxquant.cli.options import COMMANDS, add_options

PAGE = Path(__file__).parents[1] / "reference/command.md"


def usage_of(action: argparse.Action) -> str:
    if not action.option_strings:
        return action.dest.upper()
    if action.nargs == 0:
        return action.option_strings[-1]
    return f"{', '.join(action.option_strings)} {action.metavar or action.dest.upper()}"


def meaning_of(action: argparse.Action) -> str:
    meaning = re.sub(r"--[a-z-]+", r"`\g<0>`", action.help)
    if action.choices:
        meaning += f". One of {', '.join(f'`{choice}`' for choice in action.choices)}."
    return meaning


def tables() -> str:
    commands_by_row: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        add_options(name, parser)
        for group in parser._action_groups:  # argparse has no public way to list its options.
            for action in group._group_actions:
                commands_by_row[group.title][f"| `{usage_of(action)}` | {meaning_of(action)}"].append(name)
    lines = []
    for title, rows in commands_by_row.items():
        users = max(rows.values(), key=len)
        lines += [
            "",
            f"**{title}** ({', '.join(f'`{name}`' for name in users)})",
            "",
            "| Option | Meaning |",
            "|---|---|",
        ]
        for row, names in rows.items():
            exceptions = [f"`{name}`" for name in users if name not in names]
            lines.append(f"{row}; not for {' or '.join(exceptions)} |" if exceptions else f"{row} |")
    return "\n".join(lines)


def refreshed_page() -> str:
    before, _, after = re.split(r"<!-- options -->|<!-- end -->", PAGE.read_text())
    return f"{before}<!-- options -->\n{tables()}\n\n<!-- end -->{after}"


if __name__ == "__main__":
    PAGE.write_text(refreshed_page())
