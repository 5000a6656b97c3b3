# The schedule of "Focal Loss for Dense Object Detection", for COCO:
#   kdet train --config examples/retinanet_paper.yaml --data coco/
model: retinanet
preset: paper
image_size: [800, 1344]
batch_size: 16
optimizer: sgd
learning_rate: 0.01
momentum: 0.9
weight_decay: 0.0001
clip_norm: 0
steps: 90000
warmup_steps: 500
schedule: steps
drop_steps: [60000, 80000]
average_weights: false
patience: 0
# Flips are the paper's only augmentation.
flip: 0.5
scale: [1, 1]
shift: 0
color_jitter: false
