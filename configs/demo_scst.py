"""Self-critical training after demo_xe. `make demo` runs it.

    python main.py --config demo_scst

With demo_xe it takes 6 minutes on one core of a 2.0 GHz Xeon. It raises validation CIDEr from 491 to 528.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config()
    config.train.objective = "scst"
    config.train.init_from = "runs/demo_xe"
    config.train.epochs = 1
    config.train.batch_size = 16
    config.train.learning_rate = 1e-4
    config.train.schedule = "cosine"
    config.train.validations_per_epoch = 2
    config.train.expects_gpu = False
    config.scst.temperature = 0.7
    return config
