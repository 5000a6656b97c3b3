"""What fills unused rows and pixels. Running an export needs these without Keras."""

PADDING = -1  # the label of an unused row of truth or detections
FILL = 114  # the grey of pixels outside the picture
DARKNET_GREY = 128  # in its place, around a centred picture
