"""The network, in Flax NNX. No I/O happens here; `docs/model.md` maps the equations to these files."""
