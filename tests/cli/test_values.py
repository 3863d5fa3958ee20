from argparse import ArgumentTypeError

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxlogloss._cli.values import parse_axis, parse_integer, parse_number


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("7.1%", 0.071),
        (" -1/4", -0.25),
        ("1,4,10", [1, 4, 10]),
        ("0,3", [0, 3]),
        ("10%,1/2,0.9", [0.1, 0.5, 0.9]),
        ("4,", [4]),
        ("25%:3/4:3", [0.25, 0.5, 0.75]),
        ("1:100:3:LOG", [1, 10, 100]),
        ("0:999:1,000", np.arange(1000)),
    ],
)
def test_axes(text, expected):
    np.testing.assert_array_equal(parse_axis(text), np.array(expected, float), strict=True)


@pytest.mark.parametrize("text", ["0,3", "0,05", "10,000", "0,1:0,9:5", "0,5%"])
def test_an_ambiguous_comma_is_named(text):
    with pytest.raises(ArgumentTypeError, match="ambiguous"):
        parse_axis(text, is_positive=True)


@pytest.mark.parametrize("text", ["", "%", "1/0", "1/", "1/2/3", "x%", "30%%"])
def test_malformed_numbers(text):
    with pytest.raises(ArgumentTypeError, match="expected a number"):
        parse_number(text)


@given(st.integers(0, 2**31))
def test_integers_may_have_thousands_separators(number):
    assert parse_integer(f"{number:,}") == parse_integer(f"{number:_}") == number


@given(st.lists(st.floats(allow_nan=False), min_size=2))
def test_a_list_of_floats_is_read_exactly(numbers):
    assert parse_axis(",".join(map(repr, numbers))).tolist() == numbers
