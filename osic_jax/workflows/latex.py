"""A table for a paper. Its cells hold users' text, which stays text."""

from collections.abc import Sequence

from osic_jax.escapes import printable

_ESCAPES = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # It would be an argument of the line break before it, and so would a star.
        "*": "{*}",
        "±": r"$\pm$",
    }
)


def tabular(header: Sequence[str], rows: Sequence[Sequence[str]], note: str) -> str:
    """Returns a LaTeX tabular that needs no package. `note` becomes a comment."""

    def line(cells: Sequence[str]) -> str:
        return " & ".join(printable(cell).translate(_ESCAPES) for cell in cells) + r" \\"

    begin = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    body = [r"\hline", line(header), r"\hline", *map(line, rows), r"\hline"]
    return "\n".join([f"% {printable(note)}", begin, *body, r"\end{tabular}", ""])
