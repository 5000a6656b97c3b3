"""Time a step and prediction, to compare settings of TF_ENABLE_ONEDNN_OPTS: python kernels.py"""

from functools import partial

import keras
from scaling import batch_for, milliseconds, small_model

from kdet.backend import processor

SIDES = {"retinanet": 256, "ssd300": 320, "yolov3-tiny": 320}
BATCH, BOXES = 8, 20

if __name__ == "__main__":
    print("model          step ms  predict 8  predict 1")
    for name, side in SIDES.items():
        model = small_model(name, 3, image_size=side)
        model.compile(keras.optimizers.SGD(0.0))
        x, y = batch_for(model, BATCH, BOXES)
        step = partial(model.train_on_batch, x, y)
        lone = x[: 2 if processor.is_slow_on_one_image() else 1]  # as in `kdet.predict`
        calls = (step, partial(model.predict_on_batch, x), partial(model.predict_on_batch, lone))
        print(f"{name:11}" + "".join(f"{milliseconds(call):11.0f}" for call in calls), flush=True)
