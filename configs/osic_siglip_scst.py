"""osic-siglip's second stage: self-critical training after osic_siglip_xe.

    python main.py --config osic_siglip_scst [--config.train.init_from=RUN]

docs/results.md gives its time, its scores, and the flags of the short third stage that penalises invented objects.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("siglip_scst")
    config.train.init_from = "runs/osic_siglip_xe"
    config.train.epochs = 2
    config.train.validations_per_epoch = 2
    return config
