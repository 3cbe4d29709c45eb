import pytest

from virtstain.errors import TableError
from virtstain.tables import read_table, write_table


def points(tmp_path, text, encoding="utf-8"):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    return [(row.number("x"), row.number("y")) for row in read_table(tmp_path / "a.csv", ("x", "y")).rows]


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n1.5,2\n3,4\n",
        "\ufeffX;Y\r\n1,5;2\r\n;\r\n3;4",
        "sep=;\nMy points; été\n\ny ; x\n2;1.5\n4;3\n",
        ' \tx\ty\tnote\n1\t"1,5"\t2\n2\t3\t4e0\t"a\nb"\n',
        "name,x,y\na,1.5,2\nb,3,4\n,,\nTotal,4.5,6\nMean:,2.25,3\n",
        "name,x,y\ntotal,1.5,2\nb,3,4\n",
        "x, y,,\n1.5, 2,,\nx, y,,\n3, 4\n\n",
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text):
    assert points(tmp_path, text) == [(1.5, 2), (3, 4)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2\n3,4", "no header"),
        ("x,y\n", "no rows"),
        ('x,y\n"1,234",2', "line 2.*decimal or not"),
        ("x,y\n1,5,2,5", "more cells"),
        ("x,y\n1,nan", "plain number"),
        ('x,y,note\n1,2,a\n3,4,"5 cm\n6,7,b\n', "after .*line 2, and never closes"),
        pytest.param("x,y" + "," * 20_000 + "\n1,2", "16,384 columns", id="wide"),
        ("x,y,X\n1,2,3", "two columns"),
        ("x,y,é\n1,2,3", "UTF-8"),
    ],
)
def test_doubtful_tables_are_refused_by_cause(tmp_path, text, cause):
    with pytest.raises(TableError, match=cause):
        points(tmp_path, text, "cp1252")


@pytest.mark.parametrize("patient", ["#N/A", "n/a", "1.23457E+15", "1,23457E+15"])
def test_a_lost_value_does_not_name_a_patient(tmp_path, patient):
    (tmp_path / "a.csv").write_text(f"slide;patient\na.svs;{patient}\n")
    with pytest.raises(TableError, match="line 2: patient is"):
        read_table(tmp_path / "a.csv", ("slide",)).rows[0].filled("patient")


def test_text_never_becomes_a_formula(tmp_path):
    write_table(tmp_path / "a.csv", ["=a", "b", "c", "d"], [["@SUM(1)", -1.5, "++", float("nan")]])
    assert (tmp_path / "a.csv").read_text() == "'=a,b,c,d\n'@SUM(1),-1.5,++,\n"
