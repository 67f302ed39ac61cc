"""Adapts a trained model to 100 pictures or more, in any language. The backbone stays as it is.

    python main.py --config finetune --config.data.path=FOLDER [--config.train.init_from=MODEL]

It stops when validation stops improving, and keeps the starting model if that is clearly better. 300 pictures take
2 minutes on two cores of a Zen 5. With five German captions each, they give a validation CIDEr of 67.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config()
    config.data.tokenizer = "subwords"
    config.data.min_count = 2
    config.data.max_words = 40
    config.data.val_fraction = 0.15
    config.data.test_fraction = 0.0  # A few test pictures would tell little, and be missed in training.
    config.model.backbone.frozen = True
    config.model.dropout = 0.3
    config.train.init_from = "osic-siglip"
    config.train.epochs = 16
    config.train.patience = 5
    config.train.batch_size = 8
    config.train.learning_rate = 2e-3
    config.train.warmup_steps = 10
    config.train.schedule = "cosine"
    config.train.average = 0.98
    config.train.cells = 40
    config.train.drift_penalty = 2.0  # Less forgets what the model knew, and more keeps it from a new language.
    config.train.sampling_increase = 0.0
    config.train.expects_gpu = False
    config.decode.beam_size = 3
    config.decode.length_penalty = 1.0
    return config
