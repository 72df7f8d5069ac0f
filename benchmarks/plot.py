"""Draw docs/kl.svg from the table of KL against size in docs/benchmarks.md, which is where those figures are kept."""

from pathlib import Path

from m3q.plotting import Point, kl_plot, svg_of

DOCS = Path(__file__).parents[1] / "docs"
HEADER = "| Tool | Type | Stored bits | wiki |"


def points(page: str) -> list[Point]:
    table = page[page.index(HEADER) :].partition("\n\n")[0]
    rows = ([cell.strip(" `*") for cell in line.split("|")[1:5]] for line in table.splitlines()[2:])
    return [Point(kind, tool.replace("`", ""), float(bits), float(kl)) for tool, kind, bits, kl in rows]


def main() -> None:
    figure = kl_plot(
        points((DOCS / "benchmarks.md").read_text("utf-8")),
        "Stored bits for each expert weight",
        title="What granite's 1B MoE loses on WikiText-2, with only its experts quantized",
    )
    (DOCS / "kl.svg").write_bytes(svg_of(figure))


if __name__ == "__main__":
    main()
