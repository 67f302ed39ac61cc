"""The Llama family, which SmolLM2 and SmolVLM's text model belong to."""
