"""osic-siglip's first stage: DMSE, cascade DDR and a small decoder on a frozen SigLIP.

    python main.py --config osic_siglip_xe --config.data.path=FOLDER [--config.data.extra_train=FOLDER]

docs/results.md gives its time and its scores.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("siglip_xe")
    config.data.tokenizer = "subwords"
    config.data.min_count = 10
    config.model.dmse.enabled = True
    config.model.ddr.layers = 1
    config.train.epochs = 6
    return config
