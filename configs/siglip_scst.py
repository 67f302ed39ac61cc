"""flickr8k-siglip's second stage: self-critical training after siglip_xe.

    python main.py --config siglip_scst [--config.train.init_from=RUN]

On Flickr8k it takes 24 minutes on one core of a Zen 5, and raises dev CIDEr from 86 to 96.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("cpu_scst_long")
    config.train.init_from = "runs/siglip_xe"
    config.train.epochs = 16
    config.train.cells = 40
    return config
