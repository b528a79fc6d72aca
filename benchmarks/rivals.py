"""Plain OpenVINO and plain ONNX Runtime on all cores, and a timer that owes nothing to the product's."""

import os
import time
from functools import partial

import numpy as np

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

TURN_SECONDS = 0.04
SPIN_SECONDS = 0.06  # ONNX Runtime's threads spin on for up to this long, and would slow the next turn


def onnxruntime_call(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return partial(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None)


def openvino_call(path, shapes=None):
    """With `shapes`, the model is compiled for those alone, which is faster."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if shapes is not None:
        model.reshape({name: list(shape) for name, shape in shapes.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}  # the plan's precision
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return partial(request.infer, share_inputs=True, share_outputs=True)


def time_in_turns(calls, seconds, least_rounds):
    """Each call's seconds in each shuffled round, by name."""

    def turn(call):
        taken = []
        while sum(taken) < TURN_SECONDS:
            started = time.perf_counter()
            call()
            taken.append(time.perf_counter() - started)
        return np.median(taken[1:] or taken)

    for call in calls.values():
        call()
    rounds, rng, deadline = [], np.random.default_rng(0), time.perf_counter() + seconds
    while len(rounds) < least_rounds or time.perf_counter() < deadline:
        rounds.append({})
        for name in rng.permutation(list(calls)):
            rounds[-1][name] = turn(calls[name])
            time.sleep(SPIN_SECONDS)
    return {name: np.array([each[name] for each in rounds]) for name in calls}


def gains(timed):
    """The median ratio of the rounds, of "plan" over each rival."""
    return {name: float(np.median(times / timed["plan"])) for name, times in timed.items() if name != "plan"}


def milliseconds(timed):
    return [f"{np.median(times) * 1e3:.1f}" for times in timed.values()]
