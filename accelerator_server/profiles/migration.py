"""Brings a profile of an earlier format up to date as it is read. The file is never changed."""

from typing import Any

from delegate.errors import ConfigError

FORMAT_VERSION = 2

_COST_KEYS_OF_VERSION_1 = {
    *("latency_cycles", "channel_group", "weight_coding", "channel_bytes", "burst_bytes"),
    *("sram_margin", "spill_factor", "stream_factor", "input_factor", "output_factor", "mac_bytes"),
    *("block_inputs", "block_outputs", "block_steps", "channel_steps", "weight_load_cycles"),
    *("accumulators_per_mac", "fuses_activations", "fuses_padding", "free_slices", "output_cost"),
    *("wide_output_cost", "add_cost", "multiply_cost", "wide_cost", "lookup_cost"),
    *("wide_lookup_cost", "pool_cost", "transpose_cost", "matmul_cost", "layer_cycles"),
    *("channel_cycles", "elementwise_cycles", "gate_cycles", "dense_factor", "shallow_factor"),
    *("wide_factor", "transposed_conv_factor", "depthwise_factor", "chain_factor", "mean_factor"),
    *("pad_factor", "transpose_factor", "channel_transpose_factor", "bilinear_factor"),
    *("nearest_factor",),
}
"""They tuned an imitation of Vela's cost model, whose place Vela itself has taken."""


def migrated(given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The keys as the present format has them, and those of `[cost]` that now have no effect."""
    version = next((given[key] for key in given if key.lower() == "format_version"), 1)
    if isinstance(version, int) and not 1 <= version <= FORMAT_VERSION:
        raise ConfigError(
            f"format_version is {version}, and this release reads 1 to {FORMAT_VERSION}"
        )
    table_name = next((key for key in given if key.lower() == "cost"), "")
    cost = given.get(table_name)
    if version != 1 or not isinstance(cost, dict):
        return given, []
    retired = [key for key in cost if key.lower() in _COST_KEYS_OF_VERSION_1]
    kept = {key: value for key, value in cost.items() if key not in retired}
    return given | {table_name: kept}, [key.lower() for key in retired]
