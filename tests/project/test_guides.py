"""The tutorial and the guides run as a reader would run them."""

import manual
import pytest


@pytest.mark.parametrize("page", manual.GUIDES, ids=manual.name_of)
def test_a_guide_prints_what_it_says(page, tmp_path, monkeypatch, proxy):
    monkeypatch.chdir(tmp_path)
    results = list(manual.outputs(page))
    assert results
    for printed, expected in results:
        manual.assert_same_but_for_rounding(printed, expected)
