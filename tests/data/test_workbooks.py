import pytest
from data_builders import captions, ids, ods, opened, workbook, write

from osic_jax.errors import OsicError

HEADER = ["image", "caption"]
ROWS = [["a.jpg", "A dog,\nrunning; fast"], ["a.jpg", 'The "best" dog'], ["b.jpg", "Un café"]]
EXPECTED = {"a.jpg": [ROWS[0][1], ROWS[1][1]], "b.jpg": ["Un café"]}
SAME = {
    "plain": {"Sheet1": [HEADER, *ROWS]},
    "no header": {"Sheet1": ROWS},
    "a title and a margin": {"Sheet1": [["My photos"], [], *(["", *row] for row in [HEADER, *ROWS])]},
    "a remark at the side": {"Sheet1": [HEADER, [*ROWS[0], "check this one"], *ROWS[1:]]},
    "notes first": {"Notes": [["Made in May"]], "Empty": [], "Data": [HEADER, *ROWS]},
}


@pytest.mark.parametrize("layout", SAME)
def test_sheets_as_people_lay_them_out(tmp_path, layout):
    write(tmp_path, {"c.xlsx": workbook(SAME[layout]), "~$c.xlsx": b"Excel's lock"})
    assert captions(tmp_path) == captions(tmp_path / "c.xlsx") == EXPECTED


@pytest.mark.filterwarnings("error")  # calamine warns unless it is told to load the merged cells.
def test_a_merged_name_and_a_number_for_a_name(tmp_path):
    rows = [HEADER, ["", "A dog"], ["", "A pup"], [12, "A cat"]]
    write(tmp_path, {"c.xlsx": workbook({"Sheet1": rows}, merged=[(1, 2, "a.jpg")])}, ["a.jpg", "12.jpg"])
    assert captions(tmp_path) == {"a.jpg": ["A dog", "A pup"], "12": ["A cat"]}


def test_libreoffices_own_format_with_a_merged_name(tmp_path):
    margin, covered = '<table:table-cell table:number-columns-repeated="2"/>', "<table:covered-table-cell/>"
    merged = (
        '<table:table-cell office:value-type="string" table:number-rows-spanned="2">'
        "<text:p>a.jpg</text:p></table:table-cell>"
    )
    rows = [[], HEADER, [merged, "A dog"], [covered, "A pup"], ["b.jpg", "Un café"]]
    write(tmp_path, {"c.ods": ods([margin, *row] for row in rows)})
    assert captions(tmp_path) == captions(tmp_path / "c.ods") == {"a.jpg": ["A dog", "A pup"], "b.jpg": ["Un café"]}


def test_several_sheets_are_splits_or_are_refused(tmp_path):
    write(tmp_path, {"c.xlsx": workbook({"Train": [HEADER, ROWS[0]], "Validation": [HEADER, ROWS[2]]})})
    assert ids(opened(tmp_path)) == {"train": ["a.jpg"], "val": ["b.jpg"]}
    write(tmp_path, {"c.xlsx": workbook({"Draft": [HEADER, ROWS[0]], "Final": [HEADER, ROWS[2]]})})
    with pytest.raises(OsicError, match="'Draft', 'Final'"):
        opened(tmp_path)


def test_a_table_beside_a_workbook_is_read_and_the_workbook_named(tmp_path):
    write(tmp_path, {"c.xlsx": workbook(SAME["plain"]), "c.csv": "image,caption\nc.jpg,A cow\n"})
    assert captions(tmp_path) == {"c.jpg": ["A cow"]}
    assert "Not read: c.xlsx." in opened(tmp_path).notes


@pytest.mark.parametrize("entry", ["", "c.xlsx"])
def test_a_damaged_workbook(tmp_path, entry):
    with pytest.raises(OsicError, match=r"c\.xlsx as a workbook"):
        opened(write(tmp_path, {"c.xlsx": workbook(SAME["plain"])[:-300]}) / entry)
