"""Holds the fitted constants of the models of time by which a forward pass gets its path and its tile.

They are nanoseconds on an H100, and the work that they count is that of one multiprocessor. The fused path's model is
within about 7% of a sweep over tiles and deformable layers. Other cards differ in the models only by their tensor
cores' rate and their memories. `scripts/refit.py` measures a card and prints this table anew.
"""

NS: dict[str | tuple[str | int, ...], float] = {
    # In the fused kernel, a warp gathers a step of the depth. The key has a sample's corners and a slot's bytes.
    ("gather", 4, 128): 44,
    ("gather", 4, 64): 59,
    ("gather", 4, 32): 120,
    ("gather", 4, 16): 138,
    ("gather", 1, 128): 12,
    ("gather", 1, 64): 16,
    ("gather", 1, 32): 25,
    ("gather", 1, 16): 35,
    # The warp then multiplies each byte of the stage, with the instruction in the key.
    ("multiply", "wgmma"): 0.0021,
    ("multiply", "mma"): 0.0048,
    # These are waits, which resident blocks overlap.
    "block": 1600,
    "step": 435,
    "leading step": 305,
    # Other launches add up the parts of a sum, pack the weights and repack the image.
    "parts launch": 2900,
    "part of a sum": 0.21,
    "packing launch": 1300,
    "packed byte": 0.07,
    "copy launch": 2500,
    "planar byte": 0.15,  # of an output whose channels are apart
    # The staged path writes columns, multiplies them, and may finish the sums.
    "staged launches": 5000,
    "staged byte": 0.066,
    "staged multiply-add": 0.00036,
    "staged finish": 1200,
    "staged sum": 0.25,
    # The explicit path has one im2col kernel for wide offset groups, and one for narrow ones.
    "explicit launches": 14000,
    "explicit entry": 1.0,
    "narrow launches": 5500,
    "narrow byte": 0.17,
    "explicit sample": 0.5,
    "explicit sum": 0.8,
    ("explicit multiply-add", 2): 0.0004,  # the key has the bytes of a value
    ("explicit multiply-add", 4): 0.006,
}


def gather_ns(corners: int, slot_bytes: int) -> float:
    """Return the time that a warp of the fused kernel takes to gather one step of the depth."""
    return max(corners / 4, 1) * NS["gather", min(corners, 4), slot_bytes]
