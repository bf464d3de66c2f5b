"""The sampling core says where taps lie, and which pixels a point reads with what weights. Every backend uses it.

| Module | Holds |
|---|---|
| `rules` | The decorators, and the built-in interpolations and borders. Start here |
| `traced`, `diagnosis`, `stored` | What a decorator makes; its errors; a rule as data |
| `corners` | What follows from a rule: a sample's corners, their weights and their slopes |
| `taps`, `boxes` | The record of where an operation's taps lie; and where those of RoI pooling do |
| `frames` | Given points and PyTorch's grids, as the pixels that they read along each axis |
| `graph`, `tracing`, `intervals` | A NumPy function as an expression graph; how one is traced, and simplified |
| `derivatives`, `elementary`, `fitting` | A graph's derivative; its sines as series; the whole of it as a polynomial |
| `integers`, `limits` | Whether its whole numbers fit in 32 bits; its kinks, and the slopes beside them |
| `source` | A graph as Python for Numba, or as JavaScript |
"""
