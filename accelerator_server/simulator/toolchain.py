"""Finds the compiler that a profile names, and the timing that goes with it."""

from dataclasses import replace

from accelerator_server.backends.vela.compiler import Vela, installed_version
from accelerator_server.backends.vela.settings import SIZES
from accelerator_server.profiles.profile import Profile
from delegate.device.protocol import Timing


def is_known_to_vela(profile: Profile) -> bool:
    """One that extends an Ethos-U to another size is a chip of the user's own."""
    if not (profile.vela and profile.cost):
        return False
    return profile.cost.macs_per_cycle in SIZES[profile.vela.family]


def compiler_of(profile: Profile) -> Vela | None:
    """None too if Vela is not installed."""
    if not is_known_to_vela(profile) or (version := installed_version()) is None:
        return None
    assert profile.vela
    assert profile.cost
    figures = {key: getattr(profile.cost, key) for key in profile.users_figures}
    return Vela(version, profile.vela, int(profile.cost.macs_per_cycle), figures)


def timing_of(profile: Profile, compiler: Vela | None) -> Timing | None:
    if profile.cost is None:
        return None
    timing = profile.cost.timing
    if is_known_to_vela(profile):
        timing = replace(timing, stands_in_for="Vela")
    if compiler:
        shares_sram = bool(timing.host) and not compiler.board.sram_is_cache
        timing = replace(timing, clock_hz=compiler.board.clock_hz, shares_sram=shares_sram)
    return timing
