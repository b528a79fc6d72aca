"""The one runner of ONNX and OpenVINO plans.

Every export carries a copy of this folder, so it imports only itself, NumPy and the runtimes.

A request goes from a Runner (routes.py), which checks it (inputs.py) and picks a route, through that route's
Scheduler (scheduler.py) to the stages (onnxruntime_stage.py, openvino_stage.py).
"""

import os

# Both runtimes report usage unless told otherwise before their import.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
