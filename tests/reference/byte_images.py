"""Writes images.npz: 200 images of 3 x 8 x 8 bytes, with labels."""

import numpy as np

random = np.random.default_rng(0)
np.savez("images.npz", x=random.integers(0, 256, (200, 3, 8, 8), np.uint8), y=np.arange(200) % 10)
