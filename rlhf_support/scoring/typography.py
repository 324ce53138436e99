"""Removing the typography that surrounds numbers. The tests have an example of each step."""

import re

UNIT = r"(?:[cmk]?m|k?g|ft|in|yd|mi|mph|lbs?|oz|m?[lL]|hr?s?|min|sec|units?|st|nd|rd|th)\b"


def tidy(text: str) -> str:
    """Write each number in a text in its plainest form."""
    text = plain_signs(text)
    # Typesetters part the thousands with thin spaces, as in 47\,210. Those become commas.
    text = re.sub(r"(?<=\d)(\\,|,\\! ?|[\u00a0\u2009\u202f])(?=\d{3})", ",", text)

    # After a lone 0, a comma cannot part thousands. Outside a list, 0,125 is 0.125.
    text = re.sub(r"(?<![\d.,(\[])0,(\d+)(?!,?\d)", r"0.\1", text)

    # A number in bold or in upright type is the same number: \textbf{18} is 18.
    text = re.sub(r"\\(?:text|math)\w*\{([^{}a-zA-Z]*|\W*\d[^{}]*)\}", r"\1", text)

    # The 2 of cm^2 is no number.
    text = re.sub(rf"(?<![a-zA-Z\\])({UNIT}\}}?)(\^\{{?[23]\}}?|[²³])", r"\1", text)

    # \frac{1}{3} is 1/3, and the mixed number 2\frac12 is 5/2.
    text = re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text)
    text = re.sub(r"\\[dt]?frac *(?:\{(-?\d+)\}|(\d)) *(?:\{(\d+)\}|(\d))", r"\1\2/\3\4", text)
    text = re.sub(r"(?<![\d.,/])(\d{1,9}) (\d{1,9})/(\d{1,9})\b", improper_fraction, text)

    # Currency, per cent, degrees and LaTeX's spacing do not change which number is meant.
    currency_or_percent = r"\\?[$€£%]"
    layout = r"\\([!,;() ]|displaystyle|(left|right)\b)|`"
    degrees = r"\^\{?\\circ\}?|°"
    text = re.sub(f"{currency_or_percent}|{layout}|{degrees}", "", text)

    # 1.6 \times 10^{-19} is one number, 1.6e-19.
    times = r" *(?:\\times|\\cdot|[×·*x]) *"
    power = r"10\^(?:\{ *([-+]?\d\d?) *\}|([-+]?\d\d?)(?![\d.]\d|\d))"
    text = re.sub(rf"(?<=\d){times}{power}", r"e\1\2", text)

    # Markdown's stars go. Those between two numbers are arithmetic, and stay as a sign.
    text = re.sub(r"(?<=\d) +\* +(?=\d)|(?<=\d)\*\*(?=\d)", "×", text)
    text = re.sub(r"(?<![\d*])\*+|(?<!\*)\*+(?![\d*])", "", text)

    # #### marks GSM8K's answers, and also Markdown's headings. The 1 of "#### 1. Add them" is no answer.
    first_of_a_series = r"#{4} *1[.):] +[^\W\d]"
    with_more_lines = r"#{4} *\d\d?[.):] +[^\W\d].*\n\s*\S"
    if re.search(first_of_a_series, text) or re.search(with_more_lines, text):
        text = re.sub(r"#{4} *\d\d?[.):] +(?=[^\W\d])", "", text)
    return text


def plain_signs(text: str) -> str:
    """A typographic minus or dash is a minus, and LaTeX's {,} is a comma."""
    return re.sub("[\u2212\u2013\uff0d]", "-", text).replace("{,}", ",")


def improper_fraction(mixed: re.Match) -> str:
    whole, top, bottom = map(int, mixed.groups())
    return f"{whole * bottom + top}/{mixed[3]}"
