import numpy as np
import pytest

from placement import InputError
from placement.graphs.support.tensor_file import TensorFormat
from tests.conftest import SAMPLES

POLICY = TensorFormat("policy", "device-placement-policy", 1, "placement train")
RANKER = TensorFormat("ranker", "ranker", 2, "placement rank train")


def test_strided_and_scalar_arrays_come_back_as_they_were(tmp_path):
    arrays = {"transposed": np.arange(6).reshape(2, 3).T, "scalar": np.array(0.5, np.float32)}
    POLICY.write(tmp_path / "p", {"note": "é"}, arrays)
    header, read = POLICY.read(tmp_path / "p")
    assert header == {"version": 1, "note": "é"}
    for name, value in arrays.items():
        np.testing.assert_array_equal(read[name], value, strict=True)


@pytest.mark.parametrize(
    ("sample", "own", "other", "key"),
    [
        ("policy-v1", POLICY, RANKER, "design"),
        ("sweep-policy-v1", POLICY, RANKER, "design"),
        ("ranker-v1", RANKER, POLICY, "schema"),
    ],
)
def test_first_version_files_open_as_their_own_kind_only(sample, own, other, key):
    header, arrays = own.read(SAMPLES / f"{sample}.safetensors")
    assert header["version"] == 1 and key in header and arrays
    with pytest.raises(InputError, match=f"{sample}.*not a placement {other.kind}; `{other.command}`"):
        other.read(SAMPLES / f"{sample}.safetensors")
