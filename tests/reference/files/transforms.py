"""Image transforms with their randomness pinned, beside torchvision."""

import numpy as np
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from .case import gives, refused


def cases(random):
    # Away from the ends, where a bicubic's overshoot is cut between its two passes.
    pixels = random.integers(40, 216, (2, 3, 19, 30), np.uint8)
    np.savez("images.npz", x=pixels)
    images = torch.tensor(pixels)

    def table(*transforms):
        return {"plugin": "npy", "path": "images.npz", "transforms": list(transforms)}

    def like(expected, tolerance, plugin, **keys):
        return gives(
            f"{plugin} {keys}",
            table({"plugin": plugin, **keys}),
            input=expected.numpy(),
            tolerance=tolerance,
        )

    for name, mode in [
        ("nearest", "nearest-exact"),
        ("bilinear", "bilinear"),
        ("bicubic", "bicubic"),
    ]:
        for size in [[7, 12], [41, 52]]:
            yield like(
                functional.resize(images, size, InterpolationMode(mode)),
                2,
                "resize",
                size=size,
                filter=name,
            )
    yield like(functional.resize(images, 12), 1, "resize", size=12)
    yield like(functional.resize(images, 12, max_size=15), 1, "resize", size=12, max_size=15)
    yield like(functional.resize(images, [10, 12]), 1, "resize", height=10, multiple=4)
    yield like(functional.center_crop(images, [8, 13]), 0, "crop", size=[8, 13], center=True)
    yield like(functional.center_crop(images, [24, 13]), 0, "crop", size=[24, 13], center=True)
    middle = functional.resized_crop(images, 0, 5, 19, 19, [8, 8])
    yield like(middle, 1, "random-resized-crop", size=8, scale=[1, 1], ratio=[1, 1])
    yield like(functional.rgb_to_grayscale(images, 3), 1, "grayscale")
    for key in ["brightness", "contrast", "saturation", "hue"]:
        for amount in [-0.4, 0.1] if key == "hue" else [0.5, 1.6]:
            expected = getattr(functional, f"adjust_{key}")(images, amount)
            yield like(expected, 1, "color-jitter", **{key: [amount, amount]})
    yield like(functional.gaussian_blur(images, 5, 1.3), 1, "blur", kernel=5, sigma=1.3)
    yield like(
        images * 0 + 9, 0, "erase", scale=[1, 1], ratio=[19 / 30] * 2, value=9, probability=1
    )
    yield like(images, 0, "erase", probability=0)

    for mode, tolerance, fill in [("nearest", 0, 7), ("bilinear", 1, None)]:
        interpolation, keys = InterpolationMode(mode), {"filter": mode, "fill": fill or 0}
        expected = functional.rotate(images, 23, interpolation, fill=fill)
        yield like(expected, tolerance, "rotate", degrees=[23, 23], **keys)
        expected = functional.affine(images, -17, [0, 0], 1.3, [11, -5], interpolation, fill=fill)
        keys |= {"scale": [1.3, 1.3], "shear": [11, 11], "shear_y": [-5, -5]}
        yield like(expected, tolerance, "affine", degrees=[-17, -17], **keys)

    views = table(
        {"plugin": "copy", "to": "view"}, {"plugin": "flip", "field": "view", "probability": 1}
    )
    yield gives("a second view", views, input=pixels, view=pixels[..., ::-1])
    late = table({"plugin": "normalize"}, {"plugin": "resize", "size": 4})
    yield refused("resizing floats", late, "transforms.1", "before `normalize`")
    yield refused(
        "a slip", table({"plugin": "grayscale", "probabilty": 1}), "did you mean `probability`"
    )
