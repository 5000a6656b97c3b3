"""Train with plain `model.fit`, then predict and export: python fit.py DATASET [EPOCHS]"""

import sys

import kdet

data = kdet.load_dataset(sys.argv[1])
epochs = int(sys.argv[2]) if len(sys.argv) > 2 else 20

model = kdet.build("retinanet", data.class_names, preset="small")
model.fit(**kdet.prepare_fit(model, data, epochs=epochs), verbose=2)  # as `kdet train` would
print(model.evaluate(kdet.batches(data, "val", model), verbose=0, return_dict=True))
model.save("retinanet.keras")

[prediction] = kdet.predict(model, data.splits["val"][0].path)
print(prediction.to_json())
print(kdet.export(model, "export"))
