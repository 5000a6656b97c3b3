"""Train with plain `model.fit`, then predict and export: python fit.py DATASET [EPOCHS]"""

import sys

import keras

import kdet

data = kdet.load_dataset(sys.argv[1])
epochs = int(sys.argv[2]) if len(sys.argv) > 2 else 20

model = kdet.build("retinanet", data.class_names, preset="small")
model.compile(optimizer=keras.optimizers.AdamW(2e-4, global_clipnorm=10.0))
model.fit(
    kdet.batches(data, "train", model),
    epochs=epochs,
    callbacks=[kdet.MeanAveragePrecision(kdet.batches(data, "val", model))],
    verbose=2,
)
model.save("retinanet.keras")

[prediction] = kdet.predict(model, data.splits["val"][0].path)
print(prediction.to_json())
print(kdet.export(model, "export"))
