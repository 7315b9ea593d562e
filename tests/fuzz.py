"""Tries random programs, each in a process of its own, and prints those whose results are wrong.

python tests/fuzz.py --seed 0 --count 2000
python tests/fuzz.py --groups --count 200
python tests/fuzz.py --read-pt2 --count 200
python tests/fuzz.py --write-pt2 --count 200
"""

import argparse
import faulthandler
import gc
import multiprocessing
import sys
import traceback
from functools import partial

import torch
from programs.grouped_trial import GroupedTrial
from programs.pt2_trial import Pt2Trial
from programs.read_back import ReadBack
from programs.trial import Trial, play

_SECONDS_ALLOWED = 120


def isolated(task):
    """What ``task`` returns in a child process, which is a list of problems, or else how the child died."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run():
        # This makes torch's thread pool anew, before threads of its own can race to do so.
        torch.set_num_threads(1)
        faulthandler.enable()
        faulthandler.dump_traceback_later(_SECONDS_ALLOWED, exit=True)
        try:
            sender.send(task())
        except Exception:
            sender.send([traceback.format_exc()])

    child = context.Process(target=run)
    child.start()
    sender.close()
    try:
        problems = receiver.recv()
    except EOFError:
        child.join()
        problems = [f"it crashes or hangs, with exit code {child.exitcode}"]
    child.join()
    return problems


def problems_of(kind, seed):
    return kind.of(seed).problems()


def run_in_float(kind, seed):
    """A problem if TorchScript refuses the calibration samples, or its optimizer changes a result."""
    trial = kind.of(seed)
    if play(trial.scripted(), trial.program.calibration)[1]:
        return ["it raises where Python does not"]
    plain, optimized = (play(trial.scripted(), trial.calls(), flag)[0] for flag in (False, True))
    is_same = all(torch.allclose(y, optimized[name], 1e-2, 1e-2, True) for name, y in plain.items())
    return [] if is_same else ["its optimizer changes a result"]


def smallest(trial, problems):
    """A trial that still fails, and from which nothing more can be dropped."""
    for candidate in trial.smaller():
        if found := isolated(candidate.problems):
            return smallest(candidate, found)
    return trial, problems


def warm_up(kind):
    """Compile the observers and the emitters' functions once, rather than in each child."""
    for seed in range(-1, -40, -3):
        trial = kind.of(seed)
        # A fork would start torch's threads, which the children would wait for in vain.
        if "jit._fork" not in trial.program.source and not isolated(trial.problems):
            trial.problems()
    gc.freeze()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0, help="that of the first program; the others follow it")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--shrink", action="store_true", help="drop what a failing program does not need")
    parser.add_argument("--read-pt2", action="store_true", help="export each program, and read it back")
    parser.add_argument("--write-pt2", action="store_true", help="write each result as a .pt2, and load it")
    parser.add_argument("--groups", action="store_true", help="run each sample as a group of its own")
    options = parser.parse_args()
    kinds = {
        ReadBack: options.read_pt2,
        Pt2Trial: options.write_pt2,
        GroupedTrial: options.groups,
        Trial: True,
    }
    kind = next(kind for kind, is_chosen in kinds.items() if is_chosen)
    torch.set_num_threads(1)
    torch.set_num_interop_threads(1)
    if options.count > 50:
        warm_up(kind)
    failed = []
    for seed in range(options.seed, options.seed + options.count):
        problems = isolated(partial(problems_of, kind, seed))
        if problems and isolated(partial(run_in_float, kind, seed)):
            print(f"# seed {seed} is passed over, as torch gets the float program wrong\n", flush=True)
        elif problems:
            failed.append(seed)
            trial = kind.of(seed)
            trial, problems = smallest(trial, problems) if options.shrink else (trial, problems)
            print(f"# seed {seed}", trial, *problems[:3], "", sep="\n", flush=True)
    print(f"{len(failed)} of {options.count} programs fail", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
