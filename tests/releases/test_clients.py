"""Each release's client, which its folder keeps as it was, works against today's service."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.services.server import SUPPORT


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("*/client")), ids=lambda path: path.parent.name)
def test_its_client_works(folder, server):
    program = [sys.executable, SUPPORT / "cases/released_client.py", server.url]
    printed = subprocess.check_output(program, text=True, env={**os.environ, "PYTHONPATH": str(folder)})
    assert printed == f"problems[0].n {folder}/warptune/__init__.py\n"
