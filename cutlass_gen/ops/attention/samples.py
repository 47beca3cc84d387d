"""The lengths and page tables with which the profiler checks and times attention."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.core.sizes import ceil_div
from cutlass_gen.ops.operation import Indices

_DECODING_SHARE = 0.75  # Of the sequences in a server's mixed batch.


def _most_of_the_others(sizes: Mapping[str, int], side: str) -> int:
    """Beside one sequence of full length, as far as the packed tokens or the pages go."""
    longest, total = sizes[f"seq_{side}"], sizes.get(f"total_{side}")
    if side == "kv" and "pages" in sizes:
        total = max(sizes["pages"] * sizes["page_size"], longest + sizes["batch"])
    return longest if total is None else min(longest, (total - longest) // max(1, sizes["batch"] - 1))


def mean_length(sizes: Mapping[str, int], side: str) -> float:
    """Roughly, of the queries or the keys of the sequences that are drawn."""
    others = _most_of_the_others(sizes, side) / 2 * (1 - _DECODING_SHARE * (side == "q" and "pages" in sizes))
    return (sizes[f"seq_{side}"] + (sizes["batch"] - 1) * others) / max(1, sizes["batch"])


def shuffled_table(sizes: Mapping[str, int], lengths: NDArray[Any], random: np.random.Generator) -> NDArray[Any]:
    """Pages are shuffled, and shared only if they run out. Unused entries are -1."""
    is_used = np.arange(ceil_div(sizes["seq_kv"], sizes["page_size"])) * sizes["page_size"] < lengths[:, None]
    table, count = np.full(is_used.shape, -1), int(is_used.sum())
    table[is_used] = np.resize(random.choice(sizes["pages"], min(count, sizes["pages"]), replace=False), count)
    return table


def draw_indices(sizes: Mapping[str, int], names: Collection[str], random: np.random.Generator) -> Indices:
    """Those among `names`. One sequence has the full length, and the others are spread evenly below it."""
    batch = sizes["batch"]
    shares, is_full = random.random(batch), np.arange(batch) == random.integers(max(1, batch))
    queries, keys = (
        np.where(is_full, sizes[f"seq_{side}"], np.ceil(shares * _most_of_the_others(sizes, side)))
        for side in ("q", "kv")
    )
    drawn = {"offsets_kv": np.append(0, keys.cumsum())}
    drawn["lengths_kv"] = np.ceil(keys * 0.9) if "offsets_kv" in names else keys * bool(sizes.get("pages", 1))
    if "page_table" in names:
        queries = np.where(is_full | (random.random(batch) > _DECODING_SHARE), queries, np.minimum(queries, 1))
        drawn["page_table"] = shuffled_table(sizes, drawn["lengths_kv"], random)
    drawn["offsets_q"] = np.append(0, queries.cumsum())
    return {name: values.astype(np.int32) for name, values in drawn.items() if name in names}


def evened(sizes: Mapping[str, int], drawn: Indices, random: np.random.Generator) -> Indices:
    """Every sequence has the mean length of those drawn."""
    lengths = np.full_like(drawn["lengths_kv"], drawn["lengths_kv"].mean())
    table = {"page_table": shuffled_table(sizes, lengths, random).astype(np.int32)} if "page_table" in drawn else {}
    return {"lengths_kv": lengths} | table
