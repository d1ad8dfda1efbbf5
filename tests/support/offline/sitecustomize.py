"""Keeps a test's subprocesses on loopback. Python runs it when its folder is on PYTHONPATH."""

import sys
from urllib.error import URLError


def refuse_other_hosts(event, arguments):
    # Earth Engine's client looks up deprecated data sets as it starts, and survives a URLError.
    if event == "urllib.Request" and not arguments[0].startswith(("http://127.0.0.1:", "file:")):
        raise URLError("tests stay on loopback")
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", "localhost", None):
        raise RuntimeError(f"tests stay on loopback, and may not look up {arguments[0]}")


sys.addaudithook(refuse_other_hosts)
