"""OSIC, the one-stage image captioner, in JAX and Flax."""
