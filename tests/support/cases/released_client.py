"""A program written for the first release, which calls each method of its client. Its argument is a service's URL."""

import sys

import warptune

client, problem = warptune.Client(sys.argv[1], timeout=120), {"n": 417}
job = client.wait(client.tune("paced", [problem], trials=2, only={"block": [64, 128]}).id, timeout=240)
[result] = job.results
assert job in client.jobs(state="succeeded", kernel="paced")
assert [trial.status for trial in client.trials(job.id)] == ["ok", "ok"]
assert list(client.results(kernel="paced", problem=problem, winners=True)) == [result]
assert (client.best("paced", problem).result, client.best("paced", {"n": 418}).match) == (result, "nearest")
assert client.best("matmul", {"m": 8, "n": 8, "k": 8}, device="sm_80").match == "default"
assert client.cancel(client.wait(client.bench("paced", [problem]).id, timeout=240).id).state == "succeeded"

assert result.device in [device.name for device in client.devices()]
assert "paced" in [kernel.name for kernel in client.kernels()]
assert client.kernel("paced").spaces

other = result.model_copy(update={"problem": {"n": 100_417}})
assert client.publish(other).stored
again, unknown = client.publish_all([other, other.model_copy(update={"kernel": "no_such"})], imported=True)
assert (type(again), type(unknown)) == (warptune.Published, warptune.Refused)

try:
    client.tune("paced", [{"n": 0}])
except warptune.InvalidInput as error:
    print(error.field, warptune.__file__)
