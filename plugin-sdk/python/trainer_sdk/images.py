"""Image work at native speed, on uint8 tensors of `[channels, height, width]`.

An image has 1 or 3 channels. What the host refuses is a `ValueError`.
"""

from typing import Literal, TypeAlias

from ._services import services
from .tensor import Tensor

Filter: TypeAlias = Literal["nearest", "bilinear", "bicubic"]


def decode(data: bytes, channels: int = 3) -> Tensor:
    """Decodes JPEG, PNG, WebP or BMP, and turns it upright as its EXIF data says."""
    return services.decode_image(data, channels)


def resize(image: Tensor, height: int, width: int, filter: Filter = "bilinear") -> Tensor:
    return services.resize_image(image, height, width, filter)
