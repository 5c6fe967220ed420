"""Bring plain text, Markdown, Unicode and LaTeX to one spelling. math-verify misreads much that is not LaTeX."""

import re
import unicodedata

# Applied in order. Every repetition is bounded or runs once, so that no text makes these slow.
_BEFORE_UNICODE = [
    (r"(?<=\d)(?:[\u00a0\u2009\u202f]|\{,\}|,\\! ?|\\,)(?=\d{3})", ","),
    (r"[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}"),
    (r"(?<=\d)(?=[¼-¾⅐-⅞])", " "),
]
_AFTER_UNICODE = [
    (r"[\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}]", "-"),
    (r"\N{EM DASH}", " , "),
    (r"\N{FRACTION SLASH}", "/"),
    (r"\N{RIGHT SINGLE QUOTATION MARK}", "'"),
    (r"<<[^<>\n]{1,99}>>", ""),  # GSM8K's calculator notes
    (r"(?<=[\w)])\*\*(?=-?[\d(])|(?<=[\w)]) \*\* (?=-?[\d(])", "^"),
    (r"\*\*|__|`|</?(?:answer|b|strong)>", ""),
    (r"(?<![\w)*])([*_])(\w[^*_\n]{0,60})(?<! )\1(?![\w(])", r"\2"),
    (r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|mbox)\{([^{}]{0,200})\}", r" \1 "),
    (r"\^ ?\{?\\circ\}?|°", " "),
    (r"(?:\b[A-Z]{1,2}(?=\$\d))?\\?[$€£¥₹]|\bRs\.(?=\d)", ""),
    (r"\\(?:begin|end)\{(?:align|equation|gather)(?:ed)?\*?\}", "\n"),
    (r"(?<!\\)\\[][()]|\\(?:left|right|displaystyle)(?![a-z])|\\!", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad", " "),
    (r"\\%", "%"),
    (r"\\(?:times|cdot)(?![a-z])|[\N{MULTIPLICATION SIGN}·⋅]", "*"),
    (r"\\approx|≈|&=", "="),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"[^\S\n]+", " "),
]
_TO_LATEX = [
    (r"\^(-[\d.]+|\([^()]*\))", r"^{\1}"),
    (r"(?:√|\\?sqrt) ?(?:\(([^()]*)\)|([\d.]+|[a-z]\b))", r"\\sqrt{\1\2}"),
    (r"(?<![\\a-z])(pi|sin|cos|tan|log|ln|exp)(?![a-z])", r"\\\1"),
    (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),  # math-verify reads 3 1/2 as (3 + 1) / 2.
    (r"%", r"\\%"),
]


def tidy(text: str) -> str:
    """Without emphasis, currency signs and the delimiters of math mode."""
    text = unicodedata.normalize("NFKC", _rewrite(text, _BEFORE_UNICODE))
    return _rewrite(text, _AFTER_UNICODE).strip()


def latex(formula: str) -> str:
    return _rewrite(formula, _TO_LATEX)


def _rewrite(text: str, rules: list[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text
