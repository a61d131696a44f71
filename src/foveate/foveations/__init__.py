"""Foveations: differentiable maps from an image to the views that a network classifies."""

from foveate.foveations.base import Fixations, Foveation, Framing
from foveate.foveations.chain import Chain
from foveate.foveations.controls import Blur, Noise
from foveate.foveations.cortical import Cortical
from foveate.foveations.crops import CenterCrop, RandomCrop, TenCrop, ThreeCrop, WholeImage
from foveate.foveations.foveated import Foveated
from foveate.foveations.gaze import Gaze, offsets_from
from foveate.foveations.object_crops import ObjectCrop, OneShift, Shrink, TenShift
from foveate.foveations.parsing import parse_foveation
from foveate.foveations.peripheral_blur import PeripheralBlur
from foveate.foveations.retinal import Retinal
from foveate.foveations.saliency import SaliencyCrop

__all__ = [
    "Blur",
    "CenterCrop",
    "Chain",
    "Cortical",
    "Fixations",
    "Foveated",
    "Foveation",
    "Framing",
    "Gaze",
    "Noise",
    "ObjectCrop",
    "OneShift",
    "PeripheralBlur",
    "RandomCrop",
    "Retinal",
    "SaliencyCrop",
    "Shrink",
    "TenCrop",
    "TenShift",
    "ThreeCrop",
    "WholeImage",
    "offsets_from",
    "parse_foveation",
]
