import warnings

import pytest

from ffn_lab.report import figures


def test_letters_that_the_font_lacks_get_one_line_and_other_warnings_pass(capsys):
    figures._warn_of_missing_letters.cache_clear()
    with pytest.warns(UserWarning) as caught, figures.style():
        figure, _ = figures.panels(1, 1, 2, 1)
        figures.legend(figure, ["基準", "ゲート"])
        figures.png(figure)
        figures.saved(figure, "pdf")
        warnings.warn("another", stacklevel=1)
    assert [str(warning.message) for warning in caught] == ["another"]
    said = capsys.readouterr().err
    assert said.startswith("Warning: The figures' font lacks") and said.count("\n") == 1
