"""Removing the typography that surrounds numbers. The tests run the example under each step."""

import re

UNIT = r"(?:[cmk]?m|k?g|ft|in|yd|mi|mph|lbs?|oz|m?[lL]|hr?s?|min|sec|units?|st|nd|rd|th)\b"


def tidy(text: str) -> str:
    for step in (
        plain_signs,
        join_thousands,
        plain_decimals,
        plain_digits,
        drop_unit_powers,
        plain_fractions,
        drop_symbols,
        plain_powers_of_ten,
        drop_emphasis,
        drop_headings,
    ):
        text = step(text)
    return text


def plain_signs(text: str) -> str:
    """A typographic minus or dash is a minus.

    >>> plain_signs("\u22123")
    '-3'
    """
    return re.sub("[\u2212\u2013\uff0d]", "-", text)


def join_thousands(text: str) -> str:
    r"""LaTeX and typesetters part the thousands in several ways. All become a comma.

    >>> join_thousands(r"8{,}000 and 47\,210")
    '8,000 and 47,210'
    """
    text = text.replace("{,}", ",")
    return re.sub(r"(?<=\d)(\\,|,\\! ?|[\u00a0\u2009\u202f])(?=\d{3})", ",", text)


def plain_decimals(text: str) -> str:
    """After a lone 0, a comma cannot part thousands. Outside a list, it is a decimal point.

    >>> plain_decimals("0,125 but 10,125 and 0,1,2")
    '0.125 but 10,125 and 0,1,2'
    """
    return re.sub(r"(?<![\d.,(\[])0,(\d+)(?!,?\d)", r"0.\1", text)


def plain_digits(text: str) -> str:
    r"""A number in bold or in upright type is the same number.

    >>> plain_digits(r"\textbf{18}")
    '18'
    """
    return re.sub(r"\\(?:text|math)\w*\{([^{}a-zA-Z]*|\W*\d[^{}]*)\}", r"\1", text)


def drop_unit_powers(text: str) -> str:
    """The 2 of square centimetres is no number.

    >>> drop_unit_powers("18 cm^2")
    '18 cm'
    """
    return re.sub(rf"(?<![a-zA-Z\\])({UNIT}\}}?)(\^\{{?[23]\}}?|[²³])", r"\1", text)


def plain_fractions(text: str) -> str:
    r"""A fraction of whole numbers gets a slash, and a mixed number becomes one fraction.

    >>> plain_fractions(r"\frac{1}{3} or 2\frac12")
    '1/3 or 5/2'
    """

    def improper(mixed: re.Match) -> str:
        whole, top, bottom = map(int, mixed.groups())
        return f"{whole * bottom + top}/{mixed[3]}"

    text = re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text)
    text = re.sub(r"\\[dt]?frac *(?:\{(-?\d+)\}|(\d)) *(?:\{(\d+)\}|(\d))", r"\1\2/\3\4", text)
    return re.sub(r"(?<![\d.,/])(\d{1,9}) (\d{1,9})/(\d{1,9})\b", improper, text)


def drop_symbols(text: str) -> str:
    r"""Currency, per cent, degrees and LaTeX's spacing do not change which number is meant.

    >>> drop_symbols(r"\$18, 50\%, 90^\circ")
    '18, 50, 90'
    """
    currency_or_percent = r"\\?[$€£%]"
    layout = r"\\([!,;() ]|displaystyle|(left|right)\b)|`"
    degrees = r"\^\{?\\circ\}?|°"
    return re.sub(f"{currency_or_percent}|{layout}|{degrees}", "", text)


def plain_powers_of_ten(text: str) -> str:
    r"""Scientific notation is one number.

    >>> plain_powers_of_ten(r"1.6 \times 10^{-19}")
    '1.6e-19'
    """
    times = r" *(?:\\times|\\cdot|[×·*x]) *"
    power = r"10\^(?:\{ *([-+]?\d\d?) *\}|([-+]?\d\d?)(?![\d.]\d|\d))"
    return re.sub(rf"(?<=\d){times}{power}", r"e\1\2", text)


def drop_emphasis(text: str) -> str:
    """Markdown's stars go. Those between two numbers are arithmetic, and stay as a sign.

    >>> drop_emphasis("**18** is 2 * 9")
    '18 is 2×9'
    """
    text = re.sub(r"(?<=\d) +\* +(?=\d)|(?<=\d)\*\*(?=\d)", "×", text)
    return re.sub(r"(?<![\d*])\*+|(?<!\*)\*+(?![\d*])", "", text)


def drop_headings(text: str) -> str:
    """#### marks GSM8K's answers, and also Markdown's headings. A heading's number is no answer.

    >>> drop_headings("#### 1. Add them"), drop_headings("#### 42. I hope that helps")
    ('Add them', '#### 42. I hope that helps')
    """
    first_of_a_series = r"#{4} *1[.):] +[^\W\d]"
    with_more_lines = r"#{4} *\d\d?[.):] +[^\W\d].*\n\s*\S"
    if re.search(first_of_a_series, text) or re.search(with_more_lines, text):
        return re.sub(r"#{4} *\d\d?[.):] +(?=[^\W\d])", "", text)
    return text
