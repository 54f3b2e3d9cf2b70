"""Labelled pictures, scaled as timm's classifiers take them."""

import numpy as np
from PIL import Image

from tests.support.data import data_file

MEAN, STD = np.float32([123.7, 116.3, 103.5]), np.float32([58.4, 57.1, 57.4])


def pictures(folder, side=224, most=None):
    """The middle of each, channels first."""
    crops = []
    for path in sorted(data_file(f"data/imagenet/{folder}").iterdir())[:most]:
        with Image.open(path) as picture:
            left, top = (picture.width - 224) // 2, (picture.height - 224) // 2
            crop = picture.convert("RGB").crop((left, top, left + 224, top + 224))
        crops.append((np.asarray(crop.resize((side, side)), np.float32) - MEAN) / STD)
    return {"x": np.stack(crops).transpose(0, 3, 1, 2)[:, np.newaxis]}
