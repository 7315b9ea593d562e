"""The benchmark. tools/benchmark runs it, and docs/benchmarks.md describes its method."""

import os

# The peers would otherwise report their use to their makers.
os.environ |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "ORT_DISABLE_TELEMETRY": "1"}
