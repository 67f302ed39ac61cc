"""The image tower of Idefics3 and SmolVLM."""
