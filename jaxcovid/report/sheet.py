"""A table of text, and its CSV and LaTeX forms."""

from dataclasses import dataclass
from pathlib import Path

from jaxcovid.data.io import tables
from jaxcovid.runtime import storage

LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},  # they would bind to a `\\`
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\n": " ",
        "\r": " ",
    }
)


@dataclass(frozen=True)
class Sheet:
    """The first `labels` columns hold names, and the rest figures."""

    name: str
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    labels: int = 1

    def latex(self) -> str:
        def line(cells: list[str]) -> str:
            return " & ".join(cell.translate(LATEX) for cell in cells) + r" \\"

        columns = "l" * self.labels + "r" * (len(self.header) - self.labels)
        body = [r"\hline", line(self.header), r"\hline", *map(line, self.rows), r"\hline"]
        return "\n".join([rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}", ""])

    def write(self, folder: Path) -> None:
        tables.write_csv(folder / f"{self.name}.csv", [self.header, *self.rows])
        storage.write_text(folder / f"{self.name}.tex", self.latex())
