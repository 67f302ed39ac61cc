"""Self-critical training after finetune or finetune_vlm, whose model and data it takes.

    python main.py --config finetune_scst [--config.train.init_from=runs/finetune_vlm]

The reward is CIDEr, which needs several captions a picture to be a good guide. The run keeps the starting model
unless it beats that. After finetune_vlm on 807 COCO photographs it takes 18 minutes on one core of a Zen 5, and
adds 2 points of CIDEr, which is within the noise.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config()
    config.train.objective = "scst"
    config.train.init_from = "runs/finetune"
    config.train.epochs = 1
    config.train.batch_size = 4
    config.train.learning_rate = 1e-4
    config.train.warmup_steps = 5
    config.train.schedule = "cosine"
    config.train.log_every = 10
    config.train.expects_gpu = False
    config.scst.temperature = 0.7
    return config
