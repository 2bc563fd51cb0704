"""The routes that say which kernels and devices there are."""

from typing import Annotated

from fastapi import APIRouter, Query

from warptune.records import Device, DeviceInfo, KernelInfo, Page
from warptune.service.api.parameters import Paging, Service
from warptune.service.api.strict import StrictRoute

router = APIRouter(prefix="/v1", tags=["catalog"], route_class=StrictRoute)


@router.get("/kernels")
def list_kernels(
    service: Service,
    paging: Paging,
    autotuned: Annotated[bool, Query(description="The stored `triton:` kernels, and not the loaded ones")] = False,
) -> Page[KernelInfo]:
    return paging.of(service.kernels(autotuned=autotuned))


@router.get("/kernels/{name}")
def get_kernel(service: Service, name: str) -> KernelInfo:
    """Adds the kernel's spaces and source."""
    return service.kernel(name)


@router.get("/devices")
def list_devices(service: Service, paging: Paging) -> Page[DeviceInfo]:
    """Those that are attached, then those that only have results."""
    return paging.of(service.devices())


@router.post("/devices/correct")
def correct_device(service: Service, device: Device) -> Device:
    """Replaces the description of the known device of this name. While it is attached, its workers' stands."""
    return service.correct_device(device)
