"""Measures what loading a generator keeps in memory, and what its first calls cost. It needs Linux.

jitquant quantize HuggingFaceTB/SmolLM2-135M-Instruct --hf -o model.pt
python tools/serving.py model.pt
"""

import argparse
import statistics
import time
from pathlib import Path

import torch

import jitquant

PROMPT_TOKENS, NEW_TOKENS, REQUESTS = 64, 16, 8


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("result", type=Path, help="a decoder from jitquant quantize --hf")
    path = parser.parse_args().result
    torch.set_num_threads(1)
    before, start = megabytes("VmRSS"), time.perf_counter()
    model = jitquant.load(path)
    print(f"{path.stat().st_size / 1e6:.0f} MB loads in {time.perf_counter() - start:.1f} s")
    print(f"it peaks at {megabytes('VmHWM') - before:.0f} MB, and keeps {megabytes('VmRSS') - before:.0f} MB")
    prompt, times = torch.arange(PROMPT_TOKENS)[None], []
    for _ in range(REQUESTS):
        start = time.perf_counter()
        model.generate(prompt, max_new_tokens=NEW_TOKENS, end_tokens=[])
        times.append(1000 * (time.perf_counter() - start))
    print(
        f"requests take {times[0]:.0f} ms, {times[1]:.0f} ms and then {statistics.median(times[2:]):.0f} ms"
    )


if __name__ == "__main__":
    main()
