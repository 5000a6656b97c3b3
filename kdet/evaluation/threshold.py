"""The score threshold that a trained model reports detections from."""

import numpy as np

from kdet.evaluation.mistakes import Curve

CHOICES = np.arange(1, 100) / 100


def steady_threshold(curve: Curve, objects: int, least: float) -> float | None:
    """The middle of the thresholds whose F1 is as good as the best, within the noise.

    On a few images, F1 peaks wherever one detection happens to fall. The noise is taken as one
    standard error, so with more objects this approaches the peak. `least` is the score that the
    detections were cut at. The result is `None` if no detection is correct.
    """
    choices = CHOICES[least <= CHOICES]
    f1 = np.append(0.0, curve.f1)[np.searchsorted(-curve.scores, -choices)]
    if not f1.any():
        return None
    best = f1.max()
    good = choices[(f1 > 0) & (f1 >= best - np.sqrt(best * (1 - best) / objects))]
    return float(good[len(good) // 2])
