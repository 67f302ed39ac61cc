"""Pretrained models, loaded from the Hugging Face hub or a folder without PyTorch. Each family has a folder."""
