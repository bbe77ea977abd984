"""Each operation of RandAugment and TrivialAugment, held to torchvision's."""

import re

import numpy as np
import torch
from safetensors.torch import save_file
from torchvision.transforms import InterpolationMode, v2

from configs import ConfigCase

SHAPE = (3, 14, 18)


class Augmentation(ConfigCase):
    def setUp(self):
        super().setUp()
        self.image, size = torch.randint(30, 220, SHAPE, dtype=torch.uint8), np.prod(SHAPE)
        np.savez("images.npz", x=self.image.expand(40, *SHAPE), y=np.arange(40) % 2)
        # The model's output is its input.
        identity = {"layers.0.weight": torch.eye(size), "layers.0.bias": torch.zeros(size)}
        save_file(identity, "identity.safetensors")
        model = {
            "plugin": "mlp",
            "hidden": [],
            "outputs": int(size),
            "weights": "identity.safetensors",
        }
        table = {"plugin": "npy", "path": "images.npz", "task": "classification"}
        self.train(
            {"model": model, "data": {"train": table}, "train": {"max_steps": 0, "batch": 8}}
        )

    def assert_draws_from(self, peer, bins, keys):
        """Gives how many operations had more than one result."""
        varied = 0
        for name, (magnitudes, is_signed) in peer._AUGMENTATION_SPACE.items():
            with self.subTest(name):
                magnitudes = magnitudes(31, *SHAPE[1:])
                amounts = [0.0] if magnitudes is None else magnitudes[bins].tolist()
                # Its float32 steps fall on either side of a whole pixel or level.
                amounts += [it * by for it in amounts if it % 1 for by in (1 - 1e-6, 1 + 1e-6)]
                amounts += [-it for it in amounts] * is_signed
                apply, mode = peer._apply_image_or_video_transform, InterpolationMode.BILINEAR
                theirs = torch.stack(
                    [apply(self.image, name, it, mode, {"others": None}) for it in amounts]
                )
                operation = re.sub("(?<=.)(?=[A-Z])", "-", name).lower()
                table = f'{{{keys}, filter="bilinear", operations=["{operation}"]}}'
                rows = self.predict(
                    "--input=images.npz", "--raw", f"--set=data.eval.transforms=[{table}]"
                )
                ours = torch.tensor([it["output"] for it in rows])
                distances = torch.cdist(ours, theirs.flatten(1).float(), p=torch.inf)
                self.assertLessEqual(distances.amin(1).max(), 1)
                varied += len(ours.unique(dim=0)) > 1
        return varied

    def test_rand_augment(self):
        keys = 'plugin="rand-augment", num_ops=1, magnitude=17'
        self.assertEqual(self.assert_draws_from(v2.RandAugment(), [17], keys), 9)

    def test_trivial_augment(self):
        keys = 'plugin="trivial-augment"'
        self.assertEqual(self.assert_draws_from(v2.TrivialAugmentWide(), slice(None), keys), 11)
