import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from scipy.special import logit

from jaxlogloss import Status, Trend

SMALL_SWEEP = "sweep --p 30%,1/2 --lr 1,4,10"


def test_the_archive_keeps_the_arrays_of_format_1(run_command):
    command = "sweep --logit -1:1:3 --learning-rate 1:100:5:log --out grid.NPZ --plot map.png"
    assert run_command(command).startswith("3 x 5 runs over logit x learning_rate")
    with (
        np.load("grid.NPZ") as saved,
        np.load(Path(__file__).parents[1] / "data/format_1/sweep.npz") as old,
    ):
        assert set(saved) == set(old) | {"initial_loss", "trend", "trend_names"}
        assert saved["format_version"] == 2
        assert list(saved["trend_names"]) == [trend.name for trend in Trend]
        for name in old:
            assert (saved[name].shape, saved[name].dtype) == (old[name].shape, old[name].dtype), (
                name
            )
        inputs = ["axes", "logit", "learning_rate", "start", "tol", "max_steps"]
        for name in [*inputs, "status_names", "status", "period"]:
            np.testing.assert_array_equal(saved[name], old[name], name)
        is_converged = old["status"] == Status.CONVERGED
        for name in ["params", "loss", "steps", "error", "condition"]:
            np.testing.assert_allclose(saved[name][is_converged], old[name][is_converged], 0, 1e-8)
        np.testing.assert_allclose(saved["params"][:, 0], saved["logit"], atol=1e-8)
        np.testing.assert_allclose(saved["initial_loss"], np.log(2))
    assert imread("map.png").std() > 0.1


def test_a_small_sweep_prints_its_rows(run_command):
    header, *rows = map(str.split, run_command(SMALL_SWEEP).split("\n\n")[1].splitlines())
    assert header == ["p", "learning_rate", "start", "status", "steps", "period", "params"]
    assert [row[:2] for row in rows] == [[p, x] for p in ("0.3", "0.5") for x in ("1", "4", "10")]
    assert rows[1][3:] == ["CONVERGED", "10", "0", "-0.84729786"]
    assert (rows[2][3], rows[2][5]) == ("CYCLE", "2")
    assert "\n\n" not in run_command("sweep --p 0.1:0.9:7 --lr 1:4:7")


def test_the_csv_file_has_the_values_of_the_archive(run_command):
    run_command(f"{SMALL_SWEEP} --out grid.csv")
    run_command(f"{SMALL_SWEEP} --out grid.npz")
    table = pd.read_csv("grid.csv")
    assert table["learning_rate"].tolist() == [1, 4, 10] * 2
    with np.load("grid.npz") as saved:
        for name in ("params", "loss", "steps"):
            np.testing.assert_array_equal(table[name], saved[name].ravel())
        for name in ("status", "trend"):
            np.testing.assert_array_equal(table[name], saved[f"{name}_names"][saved[name].ravel()])


def test_no_csv_cell_is_a_formula(run_command):
    output = run_command("sweep --p 0.3,2 --start -inf,-1,1 --lr 4 --out grid.CSV")
    assert "--p must be strictly between 0 and 1, got 2.0" in output
    assert "--start must be finite, got -inf" in output
    with open("grid.CSV", newline="") as file:
        rows = list(csv.reader(file))
    assert [row[2] for row in rows[:4]] == ["start", "", "-1.0", "1.0"]
    for cell in (cell for row in rows for cell in row):
        assert not cell or cell.isidentifier() or np.isfinite(float(cell))


@pytest.mark.parametrize(
    ("name", "expected"), [("safe", [4, 4]), ("optimal", [1 / 0.21, 6.25]), ("auto", [np.nan] * 2)]
)
def test_a_named_rate_is_that_of_each_target(run_command, name, expected):
    run_command(f"sweep --p 0.3,0.8 --start 0,1,2 --learning-rate {name} --out grid.npz")
    with np.load("grid.npz") as saved:
        assert saved["learning_rate_name"] == name and list(saved["axes"]) == ["p", "start"]
        np.testing.assert_allclose(saved["learning_rate"].T, [expected] * 3)
        np.testing.assert_allclose(saved["params"].T, [logit([0.3, 0.8])] * 3, atol=1e-8)
        if name != "auto":  # At the safe rate, the first of these takes 10 steps.
            assert (saved["steps"][0, 0] == 10) == (name == "safe")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--p 10:90:3", "--p must be strictly between 0 and 1, got 10.0 and 2 more (write a perc"),
        ("--lr -2:0:3", "--learning-rate must be positive and finite, got -2.0"),
        ("--logit 800,-900", "--logit must be between -708 and 708"),
        ("--start nan,inf", "--start must be finite"),
    ],
)
def test_a_sweep_with_no_valid_run_fails_and_writes_nothing(run_command, options, cause):
    for name in ("old.npz", "old.png"):
        Path(name).write_text("old")
    command = f"sweep --out old.npz --checkpoint new {options}"
    assert cause in run_command(command + " --plot old.png" * ("start" not in options), 2)
    assert {x.name: x.read_text() for x in Path().iterdir()} == {"old.npz": "old", "old.png": "old"}


def test_a_checkpoint_is_written_and_resumed(run_command):
    output = run_command(f"{SMALL_SWEEP} --checkpoint state")
    assert Path("state").stat().st_size
    assert run_command(f"{SMALL_SWEEP} --checkpoint state") == output
    assert "checkpoint" in run_command("sweep --p 0.1,0.2 --lr 1,2 --checkpoint state", 2)


def test_one_axis_can_be_drawn(run_command, saved_figures):
    run_command("sweep --p 0.3 --lr 10,4,20 --plot line.JPEG")
    (ax,) = saved_figures[0].axes
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), [[4, 10], [10, np.nan], [20, np.nan]])
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["converged", "period 2", "period 3"] and ax.get_xlabel() == "learning_rate"
    assert len(np.unique(ax.collections[0].get_array()[0], axis=0)) == 3
    assert Path("line.JPEG").read_bytes().startswith(b"\xff\xd8")
