"""An alternative to the moving average: a small recurrent network predicts the blending weights."""

import math
from contextlib import contextmanager
from itertools import chain, pairwise
from unittest import mock

import cv2
import numpy as np
import torch
from torch import nn

from polypsight.tracking.settings import TrackingSettings
from polypsight.tracking.smoothing import FLOW_SIZE, FlowEstimator, MovingAverage, update_average

SIZE = FLOW_SIZE, FLOW_SIZE


def stack_features(average, flow, probability, clarity, decay):
    """Return five channels: `probability`, the warped `average`, and three reliability measures."""
    maps = [cv2.resize(array, SIZE) for array in (probability, flow.warp_map(average.probability))]
    scalars = [np.full(SIZE, value, np.float32) for value in (clarity, math.exp(-decay))]
    return torch.from_numpy(np.stack([*maps, flow.confidence, *scalars]))


def generate_examples(clips):
    """Yield (features, target mask) for each frame of `clips` but the first."""
    estimator, settings = FlowEstimator(), TrackingSettings()
    for clip in clips:
        average = MovingAverage(clip[0].output.probability, 1)
        for previous, (time, output, clarity, mask, _) in pairwise(clip):
            interval = settings.default_interval if time is None else time - previous.time
            decay = interval / settings.smoothing_time_constant
            flow = estimator.estimate_flow(previous.output.grey, output.grey)
            arguments = average, flow, output.probability, clarity, decay
            crop = mask[output.box.slices].astype(np.float32)
            target = cv2.resize(crop, SIZE, interpolation=cv2.INTER_AREA)
            yield stack_features(*arguments), torch.from_numpy(target)
            average = update_average(*arguments)


def train_gate(examples, step_count):
    """Return a network that maps features to blending weights, trained with a soft Dice loss."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    gate = nn.Sequential(
        nn.Conv2d(5, 12, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(12, 12, 3, padding=3, dilation=3),
        nn.ReLU(),
        nn.Conv2d(12, 1, 1),
        nn.Sigmoid(),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    )
    optimiser = torch.optim.Adam(gate.parameters(), 5e-3)
    for _ in range(step_count):
        batch = [examples[index] for index in torch.randint(len(examples), (16,))]
        inputs, targets = map(torch.stack, zip(*batch, strict=True))
        blended = torch.lerp(inputs[:, 0], inputs[:, 1], gate(inputs)[:, 0])
        dice = (2 * (blended * targets).sum((1, 2)) + 20) / ((blended + targets).sum((1, 2)) + 20)
        optimiser.zero_grad()
        (-dice.mean()).backward()
        optimiser.step()
    return gate


@contextmanager
def use_learned_smoothing(groups, step_count=600):
    """Train a gate on the clips in `groups`, and patch `update_average` to use it."""
    gate = train_gate(list(generate_examples(chain.from_iterable(groups.values()))), step_count)

    @torch.no_grad()
    def update_with_gate(average, flow, probability, clarity, decay):
        if average is None or flow is None:
            return MovingAverage(probability, 1)
        alpha = gate(stack_features(average, flow, probability, clarity, decay)[None])[0, 0].numpy()
        alpha = cv2.resize(alpha, probability.shape[::-1])
        warped = flow.warp_map(average.probability)
        return MovingAverage(probability + alpha * (warped - probability), 1)

    with mock.patch("polypsight.tracking.smoothing.update_average", update_with_gate):
        yield
