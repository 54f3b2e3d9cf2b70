"""What a profile tells Vela."""

from typing import Annotated, Literal

import msgspec

SIZES = {
    "ethos-u55": (32, 64, 128, 256),
    "ethos-u65": (256, 512),
    "ethos-u85": (128, 256, 512, 1024, 2048),
}
"""The MACs per cycle of the chips that Vela knows."""
ARM_CONFIG = "Arm/vela.ini"


class VelaSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A profile's `[vela]` table. Under `extends`, keys are inherited one by one.

    The chip's size is `macs_per_cycle` in `[cost]`. With a size that Vela does not know, or with
    `vela = false`, the profile is a chip of your own, and has no compiler.

    If your own profile gives `clock_hz`, `flash_bytes_per_cycle`, `sram_bytes_per_cycle` or
    `sram_cache_bytes` in `[cost]`, that replaces the value in Vela's config.
    """

    family: Literal["ethos-u55", "ethos-u65", "ethos-u85"]
    config: str = ARM_CONFIG
    """Your `vela.ini`, from the profile's folder. A section that it lacks is taken from Arm's."""
    system_config: str
    memory_mode: str
    timeout_seconds: Annotated[float, msgspec.Meta(gt=0, le=86_400)] = 600
    """For one compile. A client also stops waiting after its `prepare_timeout`."""
