"""Ask TF Serving over REST: python rest_client.py HOST:PORT MODEL_NAME IMAGE...

It needs only Python's standard library, and prints a line of JSON for each image.
"""

import base64
import json
import sys
import urllib.error
import urllib.request
from pathlib import Path

address, model, *paths = sys.argv[1:]
url = f"http://{address}/v1/models/{model}:predict"
for path in paths:
    encoded = base64.b64encode(Path(path).read_bytes()).decode()
    body = json.dumps({"instances": [{"image_bytes": {"b64": encoded}}]}).encode()
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            (found,) = json.load(response)["predictions"]
    except urllib.error.HTTPError as error:
        sys.exit(f"{path}: {error.read().decode()}")
    except urllib.error.URLError as error:
        sys.exit(f"{address}: {error.reason}")
    if found.get("error"):  # the server could not decode this file
        sys.exit(f"{path}: {found['error']}")
    detections = [
        {"box": found["boxes"][n], "label": found["class_names"][n], "score": found["scores"][n]}
        for n in range(found["count"])
    ]
    print(json.dumps({"image": path, "detections": detections}))
