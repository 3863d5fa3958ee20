import json
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib.image import imread
from scipy.special import expit


def reject_constant(name):
    raise AssertionError(f"{name} is not JSON")


def get_report(run_command, command):
    return json.loads(run_command(f"run {command} --json"), parse_constant=reject_constant)


@pytest.mark.parametrize(
    ("command", "order", "rate"),
    [
        ("--p 0.3", 1, 0.16),
        ("--p 0.3 --learning-rate optimal", 2, 0.2),
        ("--p .5 --start 1", 3, 1 / 12),
    ],
)
def test_the_measured_rate_is_the_predicted_one(run_command, command, order, rate):
    report = get_report(run_command, command)
    assert (report["status"], report["order"]) == ("CONVERGED", order)
    assert report["predicted_rate"] == pytest.approx(rate)
    assert report["measured_rate"] == pytest.approx(rate, 0.01)


def test_first_iterates(run_command):
    expected = [0, -0.8, -0.84010207548955023, -0.846155220109954]
    assert get_report(run_command, "--p 0.3")["iterates"][:4] == pytest.approx(expected, 1e-14)


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("--p 0.3 --start -1e3 --max-steps 1e5", "CONVERGED"),
        ("--logit -1e2 --learning-rate auto", "CONVERGED"),
        ("--p 0.3 --learning-rate 10", "CYCLE"),
        ("--p 0.3 --max-steps 0", "MAX_STEPS"),
        ("--p 0.3 --start=1e300", "STALLED"),
    ],
)
def test_statuses(run_command, command, status):
    assert get_report(run_command, command)["status"] == status
    assert run_command(f"run {command}").startswith(status)


def test_the_articles_overshoot_is_reported_as_stalled(run_command):
    output = run_command("run --logit -100 --learning-rate optimal")
    assert output.startswith("STALLED") and "1.3e+43 from the optimum" in output
    assert "about 1.34e+43 in exact arithmetic" in output


@pytest.mark.parametrize(
    ("command", "p", "rate"),
    [
        ("--p 30% --lr 2", 0.3, 2),
        ("--p 1/3 --lr=1/2 --max-steps 10,000", 1 / 3, 0.5),
        ("--p 0.3 --learning-rate limit", 0.3, 2 / 0.21),
        ("--p 0.3 --lr Safe-Limit --start -1/2", 0.3, 8),
    ],
)
def test_forms_of_numbers_and_rates(run_command, command, p, rate):
    report = get_report(run_command, command)
    assert (report["p"], report["learning_rate"]) == (p, pytest.approx(rate))


@pytest.mark.parametrize(
    ("command", "advice", "never_converges"),
    [
        ("--lr 15", "Lower the learning rate below 9.52381", True),
        ("--lr 10 --max-steps 2", "Lower the learning rate below 9.52381", True),
        ("--lr 9.52 --max-steps 100", "Raise --max-steps", False),
        ("--lr 1e-4", "Raise --max-steps", False),
        ("--lr 1e-10", "more steps than --max-steps allows", False),
        ("--lr 1e-4 --tol 0", "Raise --tol", True),
    ],
)
def test_the_advice_agrees_with_the_prediction(run_command, command, advice, never_converges):
    output = run_command(f"run --p 0.3 {command}")
    assert output.startswith("MAX_STEPS") and advice in output
    assert ("never converges" in output) == never_converges
    assert not (never_converges and "max" in output)


def test_the_json_object_keeps_the_keys_and_values_of_format_1(run_command):
    expected = json.loads((Path(__file__).parents[1] / "data/format_1/run.json").read_text())
    report = get_report(run_command, "--p 0.3 --learning-rate optimal")
    assert report["verdict"].startswith(expected.pop("verdict").partition(":")[0])
    for key, value in expected.items():
        assert report[key] == (value if isinstance(value, str) else pytest.approx(value)), key


def test_a_converging_run_compiles_five_programs(run_command, caplog):
    jax.clear_caches()
    with jax.log_compiles():
        run_command("run --p 0.3 --learning-rate optimal")
    assert 1 <= caplog.text.count("Finished XLA compilation") <= 5


@pytest.mark.parametrize("rate", [4, 10, 1e300])
def test_a_run_can_be_drawn(run_command, saved_figures, rate):
    run_command(f"run --p 0.3 --learning-rate {rate} --plot run.png")
    iterates = [0.0]
    for _ in range(3):
        iterates.append(iterates[-1] - rate * (expit(iterates[-1]) - 0.3))
    errors = np.abs(np.array(iterates) - np.log(3 / 7))

    error_axes, cobweb_axes = saved_figures[0].axes
    drawn_errors = error_axes.lines[0].get_ydata()[:4]
    np.testing.assert_allclose(drawn_errors, np.where(errors < 1e200, errors, np.nan))
    np.testing.assert_allclose(cobweb_axes.lines[2].get_xdata()[:8:2], iterates)
    pixels = imread("run.png")[..., :3]
    for half in np.array_split(pixels, 2, axis=1):  # Empty axes have only grey pixels.
        assert np.count_nonzero(np.ptp(half, axis=-1) > 0.3) > 50
