"""Names for AMD's cards, by PCI device ID."""

_ROCM_DEVICE_ID_NAME_MAP: dict[str, str] = {"0x74b5": "AMD_Instinct_MI300X", "0x744c": "AMD_Radeon_RX7900XTX"}
