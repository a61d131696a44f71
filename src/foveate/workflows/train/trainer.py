"""The training loop: SGD steps, adversarial training, the consistency loss and validation."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveate.attacks.pgd import PGD
from foveate.certificates.smoothing import NoisyModel
from foveate.core import rng
from foveate.core.devices import get_device
from foveate.core.errors import require, spell_option
from foveate.data.batch import Batch
from foveate.evaluation.goal import Goal
from foveate.evaluation.judge import Judge
from foveate.execution.optimization import is_bfloat16_beneficial, use_mixed_precision
from foveate.execution.runner import Runner
from foveate.foveations import CenterCrop, Foveated, Foveation, RandomCrop
from foveate.foveations.crops import mirror_boxes
from foveate.foveations.resample import resample_boxes
from foveate.models.classifier import Classifier
from foveate.modules.modes import use_eval_mode
from foveate.runs import distributed
from foveate.threats import Linf
from foveate.workflows.train.config import TrainingConfig
from foveate.workflows.train.datasets import DecodedDataset


class Trainer:
    """Trains `classifier` on one fixation of `foveation`, and validates it on all of them."""

    def __init__(
        self, classifier: Classifier, foveation: Foveation, config: TrainingConfig
    ) -> None:
        self.config, self.device = config, get_device(classifier)
        self.memory_format = _choose_memory_format(classifier)
        self.classifier = classifier.to(memory_format=self.memory_format)
        self.micro_batch_size = config.batch_size
        self.model: nn.Module = classifier
        self.eval_model: nn.Module = classifier
        if foveation != CenterCrop():
            self.model = Foveated(classifier, foveation.single())
            self.eval_model = Foveated(classifier, foveation)
        if config.sigma:
            self.model = NoisyModel(self.model, config.sigma)
            self.eval_model = NoisyModel(self.eval_model, config.sigma)
        self.low_precision = is_bfloat16_beneficial(classifier, self.device) and not (
            self.device.type == "cpu" and _has_tiny_feature_maps(classifier, self.model)
        )
        self.adversary = TrainingAdversary(self.model, config) if config.adversarial_eps else None
        self.optimizer = torch.optim.SGD(
            classifier.parameters(),
            config.learning_rate,
            config.momentum,
            weight_decay=config.weight_decay,
            fused=True,
        )

    def train_step(self, images: Batch, labels: Tensor, batch_fraction: float = 1) -> Tensor:
        """Take one SGD step, and return the summed loss and the number of correct predictions.

        `batch_fraction` is this rank's part of the global batch. If memory runs out, the gradient
        is accumulated over smaller micro-batches.
        """
        while True:
            self.optimizer.zero_grad()
            size, weight = self.micro_batch_size, batch_fraction / len(labels)
            slices = (slice(start, start + size) for start in range(0, len(labels), size))
            try:
                totals = [self._accumulate_gradient(images[s], labels[s], weight) for s in slices]
                break
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
                self.micro_batch_size = min(size, len(labels) + 1) // 2
        distributed.all_reduce([p.grad for p in self.classifier.parameters() if p.grad is not None])
        self.optimizer.step()
        return torch.stack(totals).sum(0)

    def _accumulate_gradient(self, images: Batch, labels: Tensor, weight: float) -> Tensor:
        if self.config.augment:
            images = _augment_images(images, self.classifier)
        if self.adversary:
            images = self.adversary(images, labels)
        if self.config.agreement:
            second_keys = rng.derive_keys(images.draw_keys(), "again")
            images = images.concatenate(images.with_keys(second_keys))
        logits = self._compute_logits(self.model, images).unflatten(0, (-1, len(labels)))
        totals = torch.stack([_sum_metrics(sample, labels) for sample in logits]).mean(0)
        loss = totals[0]
        if self.config.agreement:
            loss = loss + self.config.agreement * compute_consistency_loss(logits).sum()
        (loss * weight).backward()
        return totals.detach()

    def train_epoch(
        self, dataset: DecodedDataset, epoch: int, progress: Callable[[str, float, float], None]
    ) -> list[float]:
        """Return the mean loss and accuracy. Sampling depends on the seed and `epoch` (from 0)."""
        seed, batch_size = self.config.seed, min(self.config.batch_size, len(dataset))
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        require(
            batch_size >= world_size,
            f"{spell_option('--batch-size')} must be at least the number of processes, "
            f"{world_size}, but a batch has {batch_size} images.",
        )
        order = rng.derive_keys(dataset.ids, seed, "order", epoch).argsort()
        batches = order[: len(order) // batch_size * batch_size].view(-1, batch_size)
        totals = torch.zeros(2, device=self.device)
        self.model.train()
        with rng.use_seed(rng.hash_to_key(seed, epoch, rank), self.device):
            for step, indices in enumerate(batches):
                learning_rate = self.config.get_learning_rate(epoch + step / len(batches))
                self.optimizer.param_groups[0]["lr"] = learning_rate
                images, labels = dataset.get_batch(indices[rank::world_size], self.device)
                images = images.seeded(seed, "train", epoch)
                totals += self.train_step(images, labels, len(labels) / batch_size)
                progress("epochs", epoch + (step + 1) / len(batches), self.config.epochs)
        running_stats = [b for name, b in self.classifier.named_buffers() if ".running_" in name]
        distributed.all_reduce([totals, *(buffer.div_(world_size) for buffer in running_stats)])
        return (totals / batches.numel()).tolist()

    def evaluate_dataset(self, dataset: DecodedDataset) -> list[float]:
        """Return the mean loss and accuracy, without augmentation or attack."""
        totals = torch.zeros(2, device=self.device)
        shard = torch.arange(len(dataset))[distributed.get_rank() :: distributed.get_world_size()]
        with torch.no_grad(), use_eval_mode(self.eval_model):
            for indices in shard.split(self.micro_batch_size) if len(shard) else ():
                images, labels = dataset.get_batch(indices, self.device)
                images = images.seeded(self.config.seed, "validate")
                logits = self._compute_logits(self.eval_model, images)
                totals += _sum_metrics(logits.float(), labels)
        distributed.all_reduce([totals])
        return (totals / len(dataset)).tolist()

    @property
    def momentum(self) -> dict[str, Tensor]:
        """The optimiser's momentum buffers, by parameter name."""
        state, parameters = self.optimizer.state, self.classifier.named_parameters()
        return {name: state[p]["momentum_buffer"] for name, p in parameters if state.get(p)}

    @momentum.setter
    def momentum(self, buffers: dict[str, Tensor]) -> None:
        for name, buffer in buffers.items():
            parameter = self.classifier.get_parameter(name)
            buffer = torch.empty_like(parameter).copy_(buffer)  # in the parameter's memory format
            self.optimizer.state[parameter]["momentum_buffer"] = buffer

    def _compute_logits(self, model: nn.Module, images: Batch) -> Tensor:
        pixels = images.pixels.contiguous(memory_format=self.memory_format)
        with use_mixed_precision(self.device, self.low_precision):
            return model(images.with_pixels(pixels))


class TrainingAdversary:
    """Generates PGD examples for adversarial training (Madry et al. 2018) through `model`."""

    def __init__(self, model: nn.Module, config: TrainingConfig) -> None:
        self.model, self.eps = model, config.adversarial_eps
        step_size = min(1.25, 2 / config.adversarial_steps) * self.eps
        self.attack = PGD(
            steps=config.adversarial_steps, step_size=step_size, start="random", stop_early=False
        )
        self.runner: Runner | None = None

    def __call__(self, images: Batch, labels: Tensor) -> Batch:
        """Return adversarial examples, optimised on other random samples than training uses."""
        self.runner = self.runner or Runner(self.model, images, batch_size=len(images), live=True)
        source = replace(images, ids=images.draw_keys())  # so that the samples differ by epoch
        judge, examples = Judge(self.runner, source, Goal(labels), Linf(self.eps)), images.copied()
        for state in self.attack.descend(judge, judge.everyone()):  # success is not verified
            examples.pixels[state.rows] = state.pixels
        return examples


def compute_consistency_loss(logits: Tensor) -> Tensor:
    """Return the (N,) consistency loss of Jeong and Shin (2020) for (samples, N, classes) logits.

    It is the mean over samples of KL(mean prediction || sample's prediction).
    """
    log_probabilities = logits.log_softmax(2)
    log_mean = log_probabilities.logsumexp(0) - math.log(len(logits))
    return (log_mean.exp() * (log_mean - log_probabilities.mean(0))).sum(1)


def _sum_metrics(logits: Tensor, labels: Tensor) -> Tensor:
    loss = F.cross_entropy(logits, labels, reduction="sum")
    return torch.stack([loss, (logits.argmax(1) == labels).sum()])


def _has_tiny_feature_maps(classifier: Classifier, model: nn.Module) -> bool:
    """Detect maps no wider than their padding, where oneDNN's bfloat16 weight gradient is wrong."""
    is_tiny = []

    def check_input(conv: nn.Conv2d, inputs: tuple[Tensor, ...]) -> None:
        is_tiny.append(min(inputs[0].shape[-2:]) <= max(conv.kernel_size) // 2)

    with ExitStack() as hooks, torch.no_grad(), use_eval_mode(model):
        for layer in classifier.modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(check_input))
        model(Batch.wrap(torch.zeros(1, classifier.channels, *classifier.framing.size)).seeded(0))
    return any(is_tiny)


def _choose_memory_format(model: nn.Module) -> torch.memory_format:
    """Return channels last, unless `model` has a narrow, strided 1 x 1 convolution on a CPU.

    With AVX2, oneDNN overflows a buffer in that layer's weight gradient (torch 2.14).
    """
    is_affected = get_device(model).type == "cpu" and any(
        layer.kernel_size == (1, 1) != layer.stride and layer.in_channels < 8
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
    )
    return torch.contiguous_format if is_affected else torch.channels_last


def _augment_images(images: Batch, model: Classifier) -> Batch:
    """Apply a random crop and, with probability 1/2, a horizontal flip."""
    keys = rng.derive_keys(images.draw_keys(), "augment")
    boxes = RandomCrop(1).draw(images.with_keys(keys), model.framing, model).boxes[:, 0]
    boxes = torch.where(rng.sample_uniform(keys, 1) < 0.5, boxes, mirror_boxes(boxes))
    pixels = resample_boxes(images, boxes, model.framing.size, max_size=images.pixels.shape[2:])
    return images.with_pixels(pixels.clamp_(0, 1))
