"""The models' tokenizers, and the rules of scripts and sentences."""
