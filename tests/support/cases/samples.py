"""Results from a card that the tests do not have, for publishing."""

from datetime import UTC, datetime

from warptune import Device, Provenance, Result


def foreign_result(device="Card of a test", *, size=64, time_us=10.0, **changes):
    """A result of a kernel that the service never loaded, as the `autotune` decorator publishes one."""
    provenance = Provenance(
        device=Device(name=device, target="sm_90", sm_count=132, memory_bytes=80 * 2**30),
        triton="3.6.0",
        fingerprint="0123abcd",
        measured_at=datetime(2026, 1, 2, tzinfo=UTC),
        verified="consensus",
    )
    fields = {"kernel": "triton:model.scale", "problem": {"size": size}, "config": {"BLOCK": 128}, **changes}
    return Result(device=device, time_us=time_us, provenance=provenance, **fields)
