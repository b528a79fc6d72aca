"""Where an OpenVINO device still gives other values than ONNX Runtime, over the onnx package's test cases.

    python -m benchmarks.operators [OP...]

Each case of one node runs as it is, and with ties, NaN, infinities and large integers in its inputs: on plain
OpenVINO, and as a plan. An op with a wrong plan needs a rule in graphs/formats/onnx/openvino_hazards.py.
"""

import argparse
import multiprocessing
import signal
import tempfile
import warnings
from collections import Counter, defaultdict
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import placement as pl
from benchmarks.common import print_table
from placement.envs.measure.comparison import compare_outputs

NEWEST_OPSET, NEWEST_IR = 23, 11  # that both runtimes read
# Their further inputs are settings, such as scales, which a model holds as constants.
ONE_DATA_INPUT = {"Resize", "Upsample", "QuantizeLinear", "DequantizeLinear", "Dropout", "BatchNormalization"}
ONE_DATA_INPUT |= {"Clip", "Pad", "OneHot", "QLinearConv", "QLinearMatMul"}
ONLY_SIZES = {"Range", "ConstantOfShape", "HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix"}
ONLY_SIZES |= {"Loop"}
SECONDS_AN_OP = 90


def cases_by_op():
    cases = defaultdict(list)
    for case in load_model_tests(kind="node"):
        arrays = [
            numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in case.data_sets[0][0]
        ]
        is_plain = all(isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fiub" for x in arrays)
        if len(case.model.graph.node) == 1 and arrays and is_plain:
            cases[case.model.graph.node[0].op_type].append(
                (case.name, case.model, list(map(np.asarray, arrays)))
            )
    return cases


def with_settings_stored(model, arrays):
    """The model, and its remaining inputs: the first, and those of floats or of the first one's type."""
    node, body = model.graph.node[0], model.graph
    model.ir_version = min(model.ir_version, NEWEST_IR)
    model.opset_import[0].version = min(model.opset_import[0].version, NEWEST_OPSET)
    given = {value.name: array for value, array in zip(body.input, arrays, strict=True)}
    data = {name: x for name, x in given.items() if x.dtype.kind == "f" or x.dtype == arrays[0].dtype}
    if node.op_type in ONE_DATA_INPUT:
        data = dict(list(data.items())[:1])
    body.initializer.extend(numpy_helper.from_array(x, name) for name, x in given.items() if name not in data)
    inputs = [value for value in body.input if value.name in data]
    body.ClearField("input")
    body.input.extend(inputs)
    return model, data


def requests(given, op):
    """(kind, inputs)"""
    rng = np.random.default_rng(0)

    def changed(kinds, change):
        return {
            name: np.asarray(change(x)).astype(x.dtype) if x.dtype.kind in kinds else x
            for name, x in given.items()
        }

    def sprinkled(value, share):
        return lambda x: np.where(rng.random(x.shape) < max(share, 1 / (x.size or 1)), value, x)

    yield "as given", given
    for _ in range(0 if op in ONLY_SIZES else 2):
        yield "ties", changed("f", lambda x: rng.integers(-3, 4, x.shape) / 2)
        yield "large floats", changed("f", lambda x: 10 * rng.standard_normal(x.shape))
        yield "NaN", changed("f", sprinkled(np.nan, 0.05))
        yield "infinities", changed("f", sprinkled(np.inf, 0.05))
        yield "infinities", changed("f", sprinkled(-np.inf, 0.3))
        for bits in (7, 22, 30, 40):
            yield "large integers", changed("iu", lambda x, bits=bits: rng.integers(1, 2**bits, x.shape) | 1)


def check_op(op, cases):
    """For plain OpenVINO and for a plan: the cases and kinds of request that give wrong values."""
    import onnxruntime
    import openvino

    signal.alarm(SECONDS_AN_OP)
    onnxruntime.set_default_logger_severity(4)
    core, cluster = openvino.Core(), pl.Cluster([pl.Device("cpu", backend="openvino", cores=(0,))])
    counts, plain_wrong, plan_wrong = Counter(), set(), set()
    for name, model, arrays in cases:
        model, given = with_settings_stored(model, arrays)
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, path := Path(folder, "case.onnx"))
            try:
                original = onnxruntime.InferenceSession(path)
                plain = core.compile_model(path, "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"})
            except Exception:  # a runtime lacks the op, so nothing wrong can come of it
                continue
            graph = pl.load_graph(path)
            placed = pl.compile_plan(graph, pl.Plan([pl.Stage("cpu", tuple(graph.position))]), cluster)
        counts["cases"] += 1
        for kind, inputs in requests(given, op):
            try:
                expected = dict(zip(graph.outputs, original.run(None, inputs), strict=True))
            except Exception:  # the model does not take this request
                continue
            counts["requests"] += 1
            with suppress(RuntimeError):
                found = plain([np.array(x) for x in inputs.values()]).values()
                if not compare_outputs(dict(zip(graph.outputs, found, strict=True)), expected).matches:
                    plain_wrong.add(kind)
            with suppress(pl.PlacementError):  # a call may raise
                # ONNX Runtime gives 8-bit floats as their bits.
                outputs = {
                    x: y.view("u1") if "float8" in y.dtype.name else y for x, y in placed(inputs).items()
                }
                if not compare_outputs(outputs, expected).matches:
                    plan_wrong.add(f"{name.removeprefix('test_')}: {kind}")
        placed.close()
    return counts, sorted(plain_wrong), sorted(plan_wrong)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ops", nargs="*")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    import onnxruntime  # noqa: F401 (once, for all the workers)
    import openvino  # noqa: F401

    import placement.proof  # noqa: F401

    totals = Counter()

    def rows():
        for op, cases in cases_by_op().items():
            if args.ops and op not in args.ops:
                continue
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:  # a runtime may crash
                try:
                    counts, plain, plan = worker.submit(check_op, op, cases).result()
                except BrokenExecutor:
                    counts, plain, plan = Counter(), ["a runtime crashed or hung"], []
            totals.update(counts, ops=bool(counts), plain=bool(counts and plain), plan=bool(plan))
            if plain or plan:
                yield [op, ", ".join(plain), "; ".join(plan)]

    print_table(["Op", "Wrong on plain OpenVINO", "Wrong as a plan"], rows())
    print("\n{ops} ops, {cases} cases, {requests} requests".format_map(totals))
    print("Ops with wrong values: {plain} on plain OpenVINO, {plan} as a plan".format_map(totals))


if __name__ == "__main__":
    main()
