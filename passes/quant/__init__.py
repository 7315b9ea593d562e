"""Plain data on how values are quantized: qparams, weights, requests, evidence and the plan."""
