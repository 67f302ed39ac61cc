"""Self-critical training after cpu_xe, whose model and data it takes.

    python main.py --config cpu_scst [--config.train.init_from=RUN]

We have not scored it on a benchmark. cpu_scst_long adds 8 points of CIDEr on Flickr8k in 11 CPU-minutes.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config()
    config.train.objective = "scst"
    config.train.init_from = "runs/cpu_xe"
    config.train.epochs = 3
    config.train.batch_size = 16
    config.train.learning_rate = 1e-4
    config.train.warmup_epochs = 0.1
    config.train.schedule = "cosine"
    config.train.validations_per_epoch = 3
    config.train.expects_gpu = False
    config.scst.sampler = "sample"
    config.scst.temperature = 0.7  # At 1, label smoothing leaves too many random words in the samples.
    return config
