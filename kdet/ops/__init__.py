"""Pure, static-shape `keras.ops` functions.

Boxes are float32 `xyxy` in continuous pixels. Shape letters, throughout kdet:

    B images    H, W height and width    M padded truth boxes    A anchors
    K classes   N candidates             D padded detections
"""

import keras  # noqa: F401  (first: see kdet.registration)
