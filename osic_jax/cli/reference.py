"""Writes docs/reference.md from the commands' own parsers, the bundled configs and the table of config keys."""

import argparse
import ast

from osic_jax.cli import COMMANDS, config_keys
from osic_jax.config.loading import bundled_folder, bundled_names

_OPENING = """# Commands and config keys

This page lists every command, every [bundled config](#bundled-configs) and every [config key](#config-keys).
`make docs` writes it from the code, and a test checks that it is up to date.

`python main.py` in a clone is the same program as the installed `osic`. Results go to stdout. Progress and warnings go
to stderr. A mistake in the input makes a command exit with 2. If `caption` meets an unreadable image, or a run of a
`sweep` fails, the command finishes the rest of its work and then exits with 1.
"""

_ABOUT_CONFIGS = """## Bundled configs

Give one of these names to `--config`. [training.md](training.md#choosing-a-config) says which ones most users need.
The header of each file gives its command.
"""


def _row(action: argparse.Action) -> str:
    value = action.metavar or "|".join(action.choices or ()) or ("" if action.nargs == 0 else action.dest.upper())
    name = " ".join([*action.option_strings, str(value)]).strip()
    meaning = f"{action.help}{' (required)' if action.required and action.option_strings else ''}"
    return "| `{}` | {} |".format(name.replace("|", r"\|"), meaning)


def _configs_table() -> str:
    rows = ["| Config | What it is |", "| --- | --- |"]
    for name in bundled_names():
        source = (bundled_folder() / f"{name}.py").read_text(encoding="utf-8")
        docstring = ast.get_docstring(ast.parse(source)) or ""
        summary = docstring.partition("\n")[0]
        rows.append(f"| [`{name}`](../configs/{name}.py) | {summary} |")
    return "\n".join([*rows, ""])


def reference() -> str:
    parts = [_OPENING]
    for name, (module, summary) in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        module.add_arguments(parser)
        parts.append(f"## {name}\n\n{summary[0].upper()}{summary[1:]}. {parser.epilog or ''}".strip() + "\n")
        if parser._actions:
            parts.append("\n".join(["| Argument | Meaning |", "| --- | --- |", *map(_row, parser._actions), ""]))
    parts += [_ABOUT_CONFIGS, _configs_table()]
    return "\n".join([*parts, "## Config keys\n\nThe defaults are the paper's XE recipe.\n", config_keys.table(), ""])


if __name__ == "__main__":
    print(reference(), end="")
