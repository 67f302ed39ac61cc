"""What the user docs show, as plain data. At a release: python tests/released/surface.py > COMMIT.json"""

import argparse
import inspect
import json
import pkgutil

import osic_jax
from osic_jax.cli import COMMANDS
from osic_jax.config import bundled_names, flatten
from osic_jax.config.loading import bundled_folder

# The calls that the README, docs/ or examples/ show. Of the other names in `__all__`, only the name is promised.
DOCUMENTED = (
    *("osic_jax:train", "osic_jax:evaluate", "osic_jax:load_config", "osic_jax:Example", "osic_jax:BackboneFamily"),
    *("osic_jax:Captioner.load", "osic_jax:Captioner.__call__", "osic_jax:Captioner.describe"),
    *("osic_jax:CiderD", "osic_jax:CiderD.score", "osic_jax:CiderD.word_ids", "osic_jax:CiderD.score_ids"),
    *("osic_jax.captioner:Description", "osic_jax.data.text:tokenize"),
)


def commands():
    found = {}
    for name, (module, _) in COMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        found[name] = {
            flag: {"nargs": a.nargs, "default": a.default, "choices": a.choices, "required": a.required}
            for a in parser._actions
            for flag in a.option_strings or [a.dest]
        }
    return found


def parameters(function):
    def default(value):
        is_plain = isinstance(value, str | int | float | tuple | None)
        return "<required>" if value is inspect.Parameter.empty else value if is_plain else "<given>"

    return [[p.name, p.kind.name, default(p.default)] for p in inspect.signature(function).parameters.values()]


def surface():
    defaults = flatten(osic_jax.load_config())
    configs = {name: flatten(osic_jax.load_config(name)) for name in bundled_names()}
    found = {
        "commands": commands(),
        "keys": defaults,
        "configs": {name: {k: v for k, v in c.items() if v != defaults[k]} for name, c in configs.items()},
        "sweeps": sorted(path.stem for path in (bundled_folder() / "sweeps").glob("*.py")),
        "names": sorted(osic_jax.__all__),
        "signatures": {name: parameters(pkgutil.resolve_name(name)) for name in DOCUMENTED},
    }
    return json.loads(json.dumps(found))


if __name__ == "__main__":
    sections = (
        f' "{section}": ' + ("{\n" + ",\n".join(f'  "{k}": {json.dumps(v)}' for k, v in found.items()) + "\n }")
        if isinstance(found, dict)
        else f' "{section}": {json.dumps(found)}'
        for section, found in surface().items()
    )
    print("{\n" + ",\n".join(sections) + "\n}")
