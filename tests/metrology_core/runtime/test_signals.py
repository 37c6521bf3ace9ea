import signal
import time

import pytest

from metrology_core.errors import StoppedError
from metrology_core.runtime import signals


class SignallingFinaliser:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


def test_sigterm_inside_a_finaliser_still_stops_the_block():
    with pytest.raises(StoppedError), signals.stop_on_sigterm():
        SignallingFinaliser()
        for _ in range(1000):
            time.sleep(0.01)
