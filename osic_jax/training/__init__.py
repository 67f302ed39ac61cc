"""One training loop and its two objectives."""
