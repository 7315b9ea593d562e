"""Plain data on how values are quantized: qparams, weights, requests, statistics and the plan."""
