"""A trained R-CNN's AP without its box regression: python box_regression.py MODEL DATASET"""

import sys

import kdet

model = kdet.load_model(sys.argv[1])
regressors = model.network.get_layer("box_deltas")
regressors.set_weights([0 * weight for weight in regressors.get_weights()])
print("AP {AP:.3f}, AP50 {AP50:.3f}".format(**kdet.evaluate(model, sys.argv[2])))
