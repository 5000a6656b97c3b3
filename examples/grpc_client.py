"""Ask TF Serving over gRPC: python grpc_client.py HOST:PORT MODEL_NAME IMAGE...

It needs the package tensorflow-serving-api, and prints a line of JSON for each image.
"""

import json
import sys
from pathlib import Path

import grpc
import tensorflow as tf
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

address, model, *paths = sys.argv[1:]
with grpc.insecure_channel(address) as channel:
    service = PredictionServiceStub(channel)
    for path in paths:
        request = PredictRequest(model_spec={"name": model, "signature_name": "serving_default"})
        request.inputs["image_bytes"].CopyFrom(tf.make_tensor_proto([Path(path).read_bytes()]))
        try:
            outputs = service.Predict(request, timeout=60).outputs
        except grpc.RpcError as error:
            sys.exit(f"{path}: {error.details()}")
        if "error" in outputs and (reason := tf.make_ndarray(outputs["error"])[0]):
            sys.exit(f"{path}: {reason.decode()}")  # the server could not decode this file
        boxes, names, scores, count = (
            tf.make_ndarray(outputs[key])[0] for key in ("boxes", "class_names", "scores", "count")
        )
        detections = [
            {"box": boxes[n].tolist(), "label": names[n].decode(), "score": float(scores[n])}
            for n in range(count)
        ]
        print(json.dumps({"image": path, "detections": detections}))
