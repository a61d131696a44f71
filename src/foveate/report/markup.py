"""Citation markers, and escaping of plain text for LaTeX, Markdown and CSV."""

import re

import pandas as pd

# A Unicode noncharacter, which is reserved for a program's internal use and so is in no name.
_DELIMITER = "\ufdd0"
_CITATION = re.compile(rf" ?{_DELIMITER}(\w+){_DELIMITER}")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_FORMULA_START = re.compile(r"^([=+\-@\t\r\n])")
_GREEK_LETTERS = {"α": "alpha", "β": "beta", "γ": "gamma", "δ": "delta", "ε": "epsilon"}  # noqa: RUF001
_GREEK_LETTERS |= {"λ": "lambda", "μ": "mu", "σ": "sigma", "τ": "tau", "θ": "theta"}  # noqa: RUF001
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
    | {"`": r"\textasciigrave{}", '"': r"\texttt{\char34}"}
    | {"[": "{[}", "*": "{*}"}  # the preceding \\ would take these as its options
    | {letter: f"$\\{name}$" for letter, name in _GREEK_LETTERS.items()}
)
# Without packages, pdflatex fails on non-ASCII characters other than most Latin letters.
_UNSUPPORTED_IN_LATEX = re.compile(r"[^ -~À-ž]|[ÐÞðþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲų]")


def format_citation(key: str) -> str:
    """Return a marker for the entry `key` of `references.bib`, which `write_paper` expands."""
    return f"{_DELIMITER}{key}{_DELIMITER}"


def split_citations(text: str) -> tuple[list[str], list[str]]:
    """Return the plain segments of `text`, and the citation keys between them."""
    segments = _CITATION.split(text)
    return segments[::2], segments[1::2]


def replace_control_characters(text: str) -> str:
    """Replace them with spaces, since they end a table row or are invalid in TeX and XML."""
    return _CONTROL_CHARACTER.sub(" ", text)


def escape_markdown(text: str) -> str:
    """Escape CommonMark, and Pandoc's citations, mathematics and smart punctuation."""
    special = r"""[\\`*_\[\]<>|$&~^@"]|-(?=-)|\.(?=\.\.)"""
    return re.sub(special, r"\\\g<0>", replace_control_characters(text))


def escape_latex(text: str) -> str:
    """Escape commands and ligatures. A character that pdflatex lacks is written as `(U+4E2D)`."""
    escaped = replace_control_characters(text).translate(_LATEX_ESCAPES)
    escaped = _UNSUPPORTED_IN_LATEX.sub(lambda match: f"(U+{ord(match[0]):04X})", escaped)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)


def encode_csv(table: pd.DataFrame) -> bytes:
    """Return `table` without its index, with an apostrophe against formula injection."""
    headings = [_FORMULA_START.sub(r"'\1", str(heading)) for heading in table.columns]
    escaped = table.replace(_FORMULA_START, r"'\1", regex=True)
    return escaped.to_csv(index=False, header=headings).encode("utf-8-sig")
