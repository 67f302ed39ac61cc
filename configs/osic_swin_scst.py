"""osic-swin's second stage: self-critical training after osic_swin_xe.

python main.py --config osic_swin_scst [--config.train.init_from=RUN]
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("cpu_swin_scst")
    config.train.init_from = "runs/osic_swin_xe"
    config.train.epochs = 10
    config.train.cells = 20
    config.train.average = 0.995
    return config
