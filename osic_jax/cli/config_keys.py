"""`osic config-keys`"""

import argparse

from osic_jax.cli.options import refuse_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Prints a Markdown table."


def table() -> str:
    from osic_jax.config.keys import Role
    from osic_jax.config.values import KEYS, OPTIONS

    lines = ["| Key | Default | Meaning | May change on a resume |", "| --- | --- | --- | --- |"]
    for name, key in (KEYS | {f"{name}.*": key._replace(default="") for name, key in OPTIONS.items()}).items():
        default = f"`{key.default}`" if key.default != "" else ""
        choices = f" ({key.valid.text})" if key.valid and isinstance(key.default, str) else ""
        lines.append(f"| `{name}` | {default} | {key.meaning}{choices} | {'yes' if key.role is Role.FREE else ''} |")
    return "\n".join(lines)


def run(args: argparse.Namespace) -> int:
    refuse_overrides(args)
    print(table())
    return 0
