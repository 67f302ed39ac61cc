"""LoRA on SmolVLM, for a few hundred pictures. Its backbone is frozen, so each picture's features are cached.

    python main.py --config finetune_vlm --config.data.path=FOLDER [--config.model.decoder.prompt=TEXT]

On 807 COCO photographs it takes 50 minutes on one core of a Zen 5, and reaches a validation CIDEr of 125.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config()
    config.data.max_words = 60
    config.data.val_fraction = 0.15
    config.data.test_fraction = 0.0  # A few test pictures would tell little, and be missed in training.
    config.model.backbone.frozen = True
    config.model.dropout = 0.0
    config.model.decoder.lora_rank = 16
    config.train.init_from = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config.train.epochs = 2
    config.train.batch_size = 4
    config.train.learning_rate = 4e-4
    config.train.warmup_steps = 5
    config.train.schedule = "cosine"
    config.train.label_smoothing = 0.0  # Spread over 49,280 tokens, it would teach the model to say any of them.
    config.train.sampling_increase = 0.0
    config.train.log_every = 10
    config.train.expects_gpu = False
    config.decode.beam_size = 3
    config.decode.length_penalty = 1.0
    config.decode.batch_size = 16
    return config
