"""The PyTorch reference, with `Features` as its results."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch

from runtime import Features
from runtime.bundle import Bundle
from runtime.core.frame import rescale_points
from runtime.images import downscale_image
from train.checkpoint import Checkpoint
from train.reference import Reference


@cache
def load_reference(model):
    reference = Reference.from_model(Checkpoint.open(model).create_model().eval())
    return replace(reference, config=Bundle.open(model).config)


@torch.no_grad()
def extract_reference_features(model, image, max_keypoints, mask=None, cell_size=0, max_side=None):
    gray = downscale_image(image, max_side).copy()
    mask = None if mask is None else torch.tensor(mask)
    extracted = load_reference(model).extract(torch.tensor(gray), max_keypoints, mask, cell_size)
    return Features(
        keypoints=rescale_points(extracted.points.numpy(), gray.shape[::-1], image.shape[::-1]),
        scores=extracted.scores.numpy(),
        descriptors=extracted.descriptors.numpy(),
        sizes=extracted.scales.numpy() * np.float32(max(image.shape) / max(gray.shape)),
        angles=extracted.angles.numpy(),
        image_size=image.shape[::-1],
        model=model,
        weights=Bundle.open(model).feature_id,
        frame=gray,
    )
