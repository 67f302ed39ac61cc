"""osic-swin's second stage: self-critical training after osic_swin_xe.

python main.py --config osic_swin_scst [--config.train.init_from=RUN]

It takes 12 minutes on one core of a Zen 3, and adds about 5 points of CIDEr on Flickr8k's dev split.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("cpu_swin_scst")
    config.train.init_from = "runs/osic_swin_xe"
    config.train.epochs = 4
    config.train.cells = 20
    config.train.average = 0.99
    return config
