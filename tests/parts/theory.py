GENERATORS = [
    {"generator": "multi-index", "dimension": 9, "link": "staircase", "noise": 0.1},
    {"generator": "multi-index", "dimension": 9, "link": "hermite-3"},
    {"generator": "multi-index", "dimension": 9, "link": "two-layer", "coefficients": [1, -2]},
    {"generator": "multi-index", "dimension": 30, "link": "numpy:sinc", "rank": 1},
]
