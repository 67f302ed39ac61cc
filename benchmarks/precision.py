"""How far each 16-bit type moves a pretrained backbone's sights and gradients from float32's.

python benchmarks/precision.py microsoft/swin-tiny-patch4-window7-224 PICTURE... [--gradients]
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from osic_jax.data.images import load_image
from osic_jax.model.layers import Compute
from osic_jax.model.parameters import Blueprint
from osic_jax.pretrained.backbones import load_pretrained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backbone")
    parser.add_argument("pictures", nargs="+")
    parser.add_argument("--gradients", action="store_true", help="also those of a random projection of the last sight")
    args = parser.parse_args()
    config, weights = load_pretrained(args.backbone)
    pixels = np.stack([load_image(picture, config.image_size, config.resize_filter) for picture in args.pictures])
    pixels = np.float32((pixels / 255 - config.mean) / config.std)

    def run(dtype: str) -> list[np.ndarray]:
        blueprint = Blueprint(lambda rngs: config.build(Compute(dtype), rngs))

        def loss(params: Any, pixels: Any) -> Any:
            sights = blueprint.bind(params)(pixels)
            return (sights[-1] * jax.random.normal(jax.random.key(0), sights[-1].shape)).sum() / 100, sights

        if not args.gradients:
            return jax.device_get(jax.jit(loss)(weights, pixels)[1])
        gradients, sights = jax.jit(jax.grad(loss, has_aux=True))(weights, pixels)
        return jax.device_get([*sights, np.concatenate([np.ravel(x) for x in gradients.values()])])

    exact = run("float32")
    print("Largest value of each sight:", *(f"{np.abs(x).max():.0f}" for x in exact[: len(config.sights)]), flush=True)
    for dtype in ("float16", "bfloat16"):
        errors = (jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in zip(run(dtype), exact, strict=True))
        print(
            f"{dtype}, relative error of each sight{' and of the gradient' * args.gradients}:",
            *map("{:.2%}".format, errors),
        )


if __name__ == "__main__":
    main()
