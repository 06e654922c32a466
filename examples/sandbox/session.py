"""The function in each session's pod: it runs a request's body, and keeps the variables."""

import contextlib
import io
import sys
import threading
import traceback
from typing import Any

variables: dict[str, Any] = {}
one_at_a_time = threading.Lock()
pod_output = sys.stdout


class Answer(io.StringIO):
    """What one run prints. It also goes to the pod's output, which a client can follow."""

    def write(self, text: str) -> int:
        pod_output.write(text)
        pod_output.flush()
        return super().write(text)


def main(request: Any) -> tuple[str, int]:
    output = Answer()
    with one_at_a_time, contextlib.redirect_stdout(output):
        try:
            exec(request.body, variables)  # noqa: S102
        except BaseException:  # noqa: BLE001
            output.write(traceback.format_exc(limit=0))
            return output.getvalue(), 422
    return output.getvalue(), 200
