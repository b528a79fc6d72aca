import configparser
import contextlib
import signal
import time

import pytest

from placement.graphs.support import errors
from tests.conftest import ROOT


def test_a_ctrl_c_that_is_swallowed_comes_again(monkeypatch):
    monkeypatch.setattr(errors, "REPEAT_SECONDS", 0.2)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt), errors.repeating_interrupts():
            with contextlib.suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
            for _ in range(3000):
                time.sleep(0.01)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_hint_names_only_extras_that_exist():
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    assert set(errors.EXTRAS) == set(setup["options.extras_require"]) - {"dev"}
    assert errors.not_installed("onnxruntime", "onnxruntime").endswith("pip install .")
