"""Writes docs/reference.md from the commands' own parsers and the table of config keys."""

import argparse

from osic_jax.cli import COMMANDS, config_keys

_OPENING = """# Commands and config keys

`make docs` writes this page from the code, and a test keeps the two alike.

`python main.py` in a clone and `osic` once installed are the same program. Results go to stdout, and progress and
warnings to stderr. A mistake in the input exits with 2; an unreadable image in `caption` or a failed run in `sweep`
exits with 1 after the rest is done.
"""


def _row(action: argparse.Action) -> str:
    value = action.metavar or "|".join(action.choices or ()) or ("" if action.nargs == 0 else action.dest.upper())
    name = " ".join([*action.option_strings, str(value)]).strip()
    meaning = f"{action.help}{' (required)' if action.required and action.option_strings else ''}"
    return "| `{}` | {} |".format(name.replace("|", r"\|"), meaning)


def reference() -> str:
    parts = [_OPENING]
    for name, (module, summary) in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        module.add_arguments(parser)
        parts.append(f"## {name}\n\n{summary[0].upper()}{summary[1:]}. {parser.epilog or ''}".strip() + "\n")
        if parser._actions:
            parts.append("\n".join(["| Argument | Meaning |", "| --- | --- |", *map(_row, parser._actions), ""]))
    return "\n".join([*parts, "## Config keys\n\nThe defaults are the paper's XE recipe.\n", config_keys.table(), ""])


if __name__ == "__main__":
    print(reference(), end="")
