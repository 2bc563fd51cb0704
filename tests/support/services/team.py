"""A service as a team runs it: replicas on one PostgreSQL, with tokens. No worker is attached, so jobs stay queued."""

from support.cases.stored import CARD
from support.services.server import SUPPORT, Server

WRITE, READ, CODE = "write-secret", "read-secret", "code-secret"
JOB = {"kernel": "tiny", "problems": [{"n": 64}], "device": CARD.name}
# A token read from a file often ends in a newline.
_SETTINGS = {"WARPTUNE_TOKEN": WRITE + "\n", "WARPTUNE_READ_TOKEN": READ, "WARPTUNE_LOG_FORMAT": "json"}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def replica(folder, db):
    return Server(folder, db=db, kernels=[SUPPORT / "kernels/tiny.py"], workers=False, env=_SETTINGS)


def job_states(server):
    listed = server.http.get("/v1/jobs?limit=1000", headers=bearer(READ)).json()["items"]
    return {job["id"]: job["state"] for job in listed}
