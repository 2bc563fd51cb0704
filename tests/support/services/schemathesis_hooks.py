"""Random names are all unknown, and would end each request at its first check. So every other one gets real names."""

import hashlib

import httpx
import schemathesis
from support.cases.recordings import sample_call
from support.cases.stored import CARD, result_for

PROBLEM = {"m": 16, "n": 4096, "k": 4096}
_calls = {}


@schemathesis.hook
def before_call(context, case, kwargs):
    label = case.operation.label
    turn = _calls[label] = _calls.get(label, 0) + 1
    if turn % 2:
        return
    for name, value in {"name": "matmul", "kernel": "matmul", "id": 1}.items():
        if name in (case.path_parameters or {}):
            case.path_parameters[name] = value
    if label == "GET /v1/configs/{kernel}":
        case.query = {name: value for name, value in (case.query or {}).items() if name in ("_triton", "_fingerprint")}
        case.query |= {"device": CARD.name, **PROBLEM}
    elif label == "GET /v1/compare":
        case.query = (case.query or {}) | {"a": "job=1", "b": f"device={CARD.name}", "kernel": "tiny"}
    elif label == "POST /v1/jobs" and isinstance(case.body, dict):
        case.body |= {"kernel": "matmul", "device": CARD.name, **({"problems": [PROBLEM]} if turn % 8 else {})}
        if turn % 4:
            case.body |= {"only": {}, "configs": []}
    elif label == "POST /v1/recordings/calls":
        case.body = sample_call()
    elif label == "POST /v1/recordings/jobs" and isinstance(case.body, dict):
        case.body |= {"calls": [hashlib.sha256(sample_call()).hexdigest()], "device": CARD.name}
    elif label == "POST /v1/results" and isinstance(case.body, dict):
        case.body |= {"kernel": "triton:model.scale", "device": CARD.name}
        if isinstance(case.body.get("provenance"), dict):
            case.body["provenance"]["device"] = CARD.model_dump()
    elif label == "POST /v1/tunings" and isinstance(case.body, dict) and isinstance(case.body.get("trials"), list):
        result = result_for({"n": turn}, {"BLOCK": 1}, kernel="triton:model.scale").model_dump(mode="json")
        winner = {"problem": {}, "config": result["config"], "status": "ok", "time_us": 1}
        case.body |= {"result": result, "trials": [winner, *case.body["trials"]]}


@schemathesis.hook
def after_call(context, case, response):
    """The events of a job that stays queued would never end."""
    if response.status_code == 202:
        httpx.post(
            f"{response.request.url.partition('/v1/')[0]}/v1/jobs/{response.json()['id']}/cancel"
        ).raise_for_status()
