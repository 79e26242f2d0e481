"""Outside programs and data that some tests need."""

import os
import shutil
import subprocess

import pytest


def missing(what):
    """Skip the test on a developer's machine, and fail it in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing")


def require(program):
    return shutil.which(program) or missing(program)


def self_signed(folder, user=None):
    """The files of a certificate for 127.0.0.1, which is its own authority, and of its key."""
    public, key = folder / "server.crt", folder / "server.key"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", public]
    subprocess.run([require("openssl"), *request.split(), *names], user=user, check=True, capture_output=True)
    return public, key
