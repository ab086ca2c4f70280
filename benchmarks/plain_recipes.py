"""The two baselines: one smp network in a plain PyTorch loop, which shares no training code with Overflight.

Both take 256-pixel crops in batches of 8, with flips and quarter-turns, and learn by cross-entropy plus Dice with AdamW
at 1e-3, warm-up and cosine decay. They predict each image whole and once.
"""

import math
import time
from dataclasses import dataclass

import albumentations
import numpy as np
import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn
from torch.nn import functional

from overflight.core.arrays import IGNORE, Array, ImageArray, Mask
from overflight.core.progress import create_progress_bar

CROP, BATCH, LEARNING_RATE, WARM_UP, RARE_CROP_FRACTION = 256, 8, 1e-3, 0.05, 0.6
MEAN = 255 * torch.tensor([0.485, 0.456, 0.406])
STD = 255 * torch.tensor([0.229, 0.224, 0.225])


@dataclass(frozen=True)
class PlainRecipe:
    """Stock is U-Net on ResNet-18. Tuned is FPN on MobileNetV3, with colour jitter and crops on rare classes."""

    tuned: bool
    steps: int | None = None
    seconds: float | None = None
    """A CPU time budget, used instead of `steps`."""

    def build_network(self, class_count: int, *, pretrained: bool) -> nn.Module:
        """Build the network."""
        shared = {"encoder_weights": pretrained or None, "classes": class_count}
        widths = {"decoder_pyramid_channels": 64, "decoder_segmentation_channels": 64}
        network: nn.Module
        if self.tuned:
            network = smp.FPN("tu-mobilenetv3_large_100.ra_in1k", **widths, **shared)
        else:
            network = smp.Unet("tu-resnet18.a1_in1k", **shared)
        return network.to(memory_format=torch.channels_last if self.tuned else torch.contiguous_format)

    def train(self, pairs: list[tuple[ImageArray, Mask]], class_count: int) -> tuple[nn.Module, int, float]:
        """Return the last network, its steps and its processor seconds."""
        torch.manual_seed(0)
        crops = _CropSampler(pairs, class_count, tuned=self.tuned)
        network = self.build_network(class_count, pretrained=True)
        optimiser = torch.optim.AdamW(network.parameters())
        dice = smp.losses.DiceLoss("multiclass", ignore_index=IGNORE)
        start_time = time.process_time()
        step = 0
        progress = 0.0
        with create_progress_bar("Training", 100) as bar:
            while progress < 1:
                learning_rate = (
                    LEARNING_RATE * min((progress + 1e-3) / WARM_UP, 1) * (1 + math.cos(math.pi * progress)) / 2
                )
                optimiser.param_groups[0]["lr"] = learning_rate
                images, masks = zip(*(crops.sample_crop() for _ in range(BATCH)), strict=True)
                logits = network(_normalise_images(np.array(images))).contiguous()
                truth = torch.tensor(np.array(masks)).long()
                optimiser.zero_grad()
                (functional.cross_entropy(logits, truth, ignore_index=IGNORE) + dice(logits, truth)).backward()
                optimiser.step()
                step += 1
                progress = (
                    (time.process_time() - start_time) / self.seconds if self.seconds else step / (self.steps or 1)
                )
                bar.update(min(int(100 * progress), 100) - bar.n)
        return network.eval(), step, time.process_time() - start_time


@torch.no_grad()
def predict_mask(network: nn.Module, image: ImageArray) -> Mask:
    """Return the mask of a whole image."""
    height, width = image.shape[:2]
    padded = np.pad(image, ((0, -height % 32), (0, -width % 32), (0, 0)), mode="symmetric")
    logits: Tensor = network(_normalise_images(padded[None]))
    return logits[0, :, :height, :width].argmax(0).byte().numpy()


def _normalise_images(images: Array) -> Tensor:
    return ((torch.tensor(images) - MEAN) / STD).permute(0, 3, 1, 2)


class _CropSampler:
    def __init__(self, pairs: list[tuple[ImageArray, Mask]], class_count: int, *, tuned: bool) -> None:
        self.pairs = pairs
        self.tuned = tuned
        self.rng = np.random.default_rng(0)
        counts = np.array([np.bincount(mask.ravel(), minlength=class_count)[:class_count] for _, mask in pairs])
        self.image_indices_by_class = {
            index: np.flatnonzero(column) for index, column in enumerate(counts.T) if column.any()
        }
        self.augment = albumentations.Compose(
            [
                albumentations.PadIfNeeded(CROP, CROP, fill_mask=IGNORE),
                albumentations.D4(),
                albumentations.ColorJitter(hue=(-0.02, 0.02), p=0.8 * tuned),
            ],
            seed=0,
        )

    def sample_crop(self) -> tuple[ImageArray, Mask]:
        if self.tuned and self.rng.random() < RARE_CROP_FRACTION:
            target_class = self.rng.choice(list(self.image_indices_by_class))
            image, mask = self.pairs[self.rng.choice(self.image_indices_by_class[target_class])]
            pixel = np.unravel_index(self.rng.choice(np.flatnonzero(mask == target_class)), mask.shape)
            corner = np.array(pixel) - self.rng.integers(CROP, size=2)
        else:
            image, mask = self.pairs[self.rng.integers(len(self.pairs))]
            corner = self.rng.integers(np.maximum(np.array(mask.shape) - CROP, 0) + 1)
        top, left = np.clip(corner, 0, np.maximum(np.array(mask.shape) - CROP, 0))
        window = np.s_[top : top + CROP, left : left + CROP]
        augmented = self.augment(image=image[window], mask=mask[window])
        return augmented["image"], augmented["mask"]
