"""Any table, read into a frame."""

import pandas as pd
import pytest

from rst_nb.errors import BadInput
from rst_nb.inputs.tables import read_table

FRAME = pd.DataFrame(
    {
        "patient": [2**60 + 3 * i for i in range(30)],
        "dose": [0.1 * i if i != 1 else None for i in range(30)],
        "site": ["NA", "Zoë; north", "two\nlines, here"] * 10,
        "cured": [True, False] * 15,
    }
)


def read(folder, text):
    (folder / "table.csv").write_text(text, encoding="utf-8")
    return read_table(folder / "table.csv")


@pytest.mark.parametrize("style", [{}, {"sep": "\t"}, {"sep": ";", "decimal": ","}, {"sep": "|"}])
@pytest.mark.parametrize("top", ["", "Trial 7\n\n"])
def test_names_types_and_values_come_back(tmp_path, style, top):
    table = read(tmp_path, top + FRAME.to_csv(index=False, **style))
    assert table.index[0] == 2 + top.count("\n")
    pd.testing.assert_frame_equal(table.reset_index(drop=True), FRAME, check_exact=True)


def test_parquet_keeps_its_index_as_a_column(tmp_path):
    FRAME.set_index("patient").to_parquet(tmp_path / "table.parquet")
    table = read_table(tmp_path / "table.parquet")
    pd.testing.assert_frame_equal(table.reset_index(drop=True), FRAME)


def test_a_first_row_with_no_numbers_is_kept(tmp_path):
    table = read(tmp_path, "site,dose,age\nx,,NA\ny,0.5,31\nx,1.5,47\n")
    assert table.site.tolist() == ["x", "y", "x"] and table.age.sum() == 78


def test_years_are_a_header(tmp_path):
    assert list(read(tmp_path, "site,2023,2024\na,0.5,1.5\nb,2.5,3.5\n")) == [
        "site",
        "2023",
        "2024",
    ]


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        ("?,1.5", "line 22 has '.' among"),
        ('"1,234.5",2', "thousands"),
        ('1.5,"2', "line 22 is never closed"),
    ],
)
def test_a_slip_is_never_a_class(tmp_path, last, reason):
    with pytest.raises(BadInput, match=reason):
        read(tmp_path, "a,b\n" + "0.5,1.5\n" * 20 + last)


def test_whole_numbers_are_whole_however_they_are_spelled(tmp_path):
    table = read(tmp_path, "id,dose\n7.0,0.5\n+8,1\n-9.00,2\n")
    assert table.id.dtype == "int64" and table.id.tolist() == [7, 8, -9]


ROWS = [f"{row}.5,2.5,{row % 7}.25" for row in range(150)]


@pytest.mark.parametrize(
    "lines",
    [
        [row.replace(",", " ") + " " for row in ROWS],
        [*ROWS[:120], *(row + "," for row in ROWS[120:])],
        [*ROWS, ",,,,,"],
    ],
    ids=["trailing spaces", "late trailing commas", "a wide empty row"],
)
def test_empty_cells_past_the_last_column_are_nothing(tmp_path, lines):
    (path := tmp_path / "table.csv").write_text("\n".join(lines))
    assert read_table(path).to_numpy().tolist() == [[*map(float, r.split(","))] for r in ROWS]


def test_a_cell_may_be_long_and_an_open_quote_is_found_far_from_the_end(tmp_path):
    lines, long = ["dose,note", *(f"{row}.5,word" for row in range(20_000))], "word " * 30_000
    (path := tmp_path / "table.csv").write_text("\n".join([*lines, f"1.5,{long}"]))
    assert read_table(path).note.iloc[-1] == long.strip()
    path.write_text("\n".join([*lines[:120], '1.5,"open', *lines[120:]]))
    with pytest.raises(BadInput, match="line 121 is never closed"):
        read_table(path)
