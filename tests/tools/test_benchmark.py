"""How the benchmark turns measurements into tables. Nothing here is timed."""

import argparse
import json
import math

import pytest
import torch
from benchmarks import __main__ as benchmark
from benchmarks import measures, tables


def timing(low, median, high):
    return {"low": low, "median": median, "high": high}


def test_a_timing_is_the_median_and_the_outer_deciles():
    assert measures.timing_of([k / 1e3 for k in (*range(10, 0, -1), 500)]) == timing(2, 6, 10)


@pytest.mark.parametrize(
    "ours, verdict",
    [
        (timing(7, 8, 9), "level"),
        (timing(11, 13, 14), "level"),
        (timing(7, 8, 8.9), "1.25x"),
        (timing(12, 20, 21), "0.50x"),
    ],
)
def test_a_gap_inside_the_spread_is_level(ours, verdict):
    assert tables.speedup(ours, timing(9, 10, 11)) == verdict


def test_our_rows_are_set_against_the_fastest_other_row():
    rows = {
        tables.FLOAT: {"ms": timing(390, 400, 410)},
        "peer": {"ms": timing(19, 20, 21), "sqnr": 14.26},
        tables.DEFAULT: {"ms": timing(20, 22, 23), "sqnr": 30},
        tables.TURBO: {"ms": timing(4, 5, 6), "sqnr": 31},
    }
    page = "Before\n<!-- benchmark: peers -->\nstale\n<!-- end -->\nAfter"
    assert tables.filled(page, {"peers": {"Net": rows}}).splitlines() == [
        "Before",
        "<!-- benchmark: peers -->",
        "",
        "| Model | Quantizer | Time, ms | Speed-up | SQNR, dB |",
        "| --- | --- | --: | --: | --: |",
        "| Net | Float | 400 (390 to 410) |  |  |",
        "|  | peer | 20.0 (19.0 to 21.0) |  | 14.3 |",
        "|  | jitquant | 22.0 (20.0 to 23.0) | level | 30.0 |",
        "|  | jitquant turbo | 5.00 (4.00 to 6.00) | 4.00x | 31.0 |",
        "",
        "<!-- end -->",
        "After",
    ]


def test_the_accuracy_of_logits_ignores_their_offset():
    expected = torch.tensor([[1.0, -1.0]])
    pairs = [(expected + 50, expected), (expected + 50, -expected)]
    figures = {"sqnr": 10 * math.log10(4 / 8), "kl": math.tanh(1), "agreement": 0.5}
    assert measures.accuracy(pairs, are_logits=True) == pytest.approx(figures, abs=0.005)


def test_names_pick_suites_and_models():
    assert benchmark.chosen_jobs(["MiniLM"]) == [(x, "MiniLM") for x in ("peers", "batches", "commands")]
    assert benchmark.chosen_jobs(["generation", "SmolLM2-135M"]) == [("generation", "SmolLM2-135M")]


def test_a_partial_run_is_merged_only_with_results_of_the_same_setup(tmp_path):
    old = {"setup": {"cpu": "a", "threads": 1}, "peers": {}}
    (output := tmp_path / "results.json").write_text(json.dumps(old))
    partial, whole = (argparse.Namespace(names=names, output=output) for names in (["loading"], []))
    assert benchmark.starting_results(partial, old["setup"]) == old
    assert benchmark.starting_results(whole, old["setup"]) == {"setup": old["setup"]}
    with pytest.raises(SystemExit, match="'cpu': 'a'"):
        benchmark.starting_results(partial, {"cpu": "b", "threads": 1})


def test_the_committed_results_have_every_suite_and_model():
    results = tables.read()
    assert [job for job in benchmark.chosen_jobs([]) if job[1] not in results.get(job[0], {})] == []
