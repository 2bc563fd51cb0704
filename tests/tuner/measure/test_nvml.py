"""How NVML's readings are worded. The readings are stand-ins here; tests/acceptance has the real GPU's test."""

import os
from types import SimpleNamespace

import pynvml
import pytest

from warptune.tuner.measure.nvml import disturbances

US, OTHER = os.getpid(), os.getpid() + 1
POWER_CAP, HEAT = pynvml.nvmlClocksThrottleReasonSwPowerCap, pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
QUIET = {"holders": [US], "loads": {US: 90}, "reasons": 0, "limit_w": 700}


@pytest.mark.parametrize(
    ("readings", "found"),
    [
        ({}, []),
        ({"holders": [US, OTHER], "loads": {US: 90, OTHER: 0}}, []),
        ({"holders": [US, OTHER], "loads": {OTHER: 40}}, ["another process was running on the GPU"]),
        ({"holders": [US, OTHER], "loads": None}, ["another process had the GPU open"]),
        ({"holders": [OTHER], "loads": {OTHER: 90}}, []),
        ({"holders": [OTHER, OTHER + 1]}, ["another process had the GPU open"]),
        ({"reasons": POWER_CAP}, []),
        ({"reasons": POWER_CAP, "limit_w": 400}, ["the GPU was throttled by a power limit lowered to 400 W"]),
        ({"holders": None, "reasons": HEAT | POWER_CAP}, ["the GPU was throttled by heat"]),
        ({"reasons": None}, []),
    ],
)
def test_readings_are_put_in_words(monkeypatch, readings, found):
    def reading(name):
        if (value := (QUIET | readings)[name]) is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return value

    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: uuid,
        "nvmlDeviceGetComputeRunningProcesses": lambda gpu: [SimpleNamespace(pid=pid) for pid in reading("holders")],
        "nvmlDeviceGetProcessUtilization": lambda gpu, since: [
            SimpleNamespace(pid=pid, smUtil=load) for pid, load in reading("loads").items()
        ],
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda gpu: reading("reasons"),
        "nvmlDeviceGetEnforcedPowerLimit": lambda gpu: 1000 * reading("limit_w"),
        "nvmlDeviceGetPowerManagementDefaultLimit": lambda gpu: 700_000,
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    assert disturbances("0", 1) == found


def test_a_gpu_that_nvml_does_not_know_has_none():
    assert disturbances("unknown", 1) == []
