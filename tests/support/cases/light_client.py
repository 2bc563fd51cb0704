"""A program that has only the light client. Its argument is a service's URL."""

import importlib
import pickle
import pkgutil
import sys

import warptune

for module in pkgutil.iter_modules(warptune.__path__, "warptune."):
    importlib.import_module(module.name)
client, problem = warptune.Client(sys.argv[1], timeout=120), {"m": 24, "n": 40, "k": 56}
job = client.wait(client.tune("matmul", [problem], trials=2).id, timeout=240)
answer = pickle.loads(pickle.dumps(client.best("matmul", problem)))
print(job.state, answer.match)
