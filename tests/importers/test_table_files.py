"""Tests event tables as people save them, and as they get damaged."""

import gzip
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from collexport.cli import output
from collexport.cli.main import main
from collexport.importers import csv_reader, event_table
from tests.analysing import analyze, damaged, refusal, report_or_none, seeded
from tests.harness import verdict
from tests.simulation import faults, shapes
from tests.simulation.tables import HEADER, as_text, rows_of

ROWS = rows_of(shapes.pipelined(faults.sleeps(0.1, 1), seconds=2.5, stages=2, microbatches=2))
CLEAN = as_text(ROWS)


@pytest.fixture
def save(tmp_path):
    def save(content):
        (tmp_path / "job.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "job.csv"

    return save


@st.composite
def saved_by_somebody(draw):
    separator, flip = draw(st.sampled_from(",;\t|")), lambda: draw(st.booleans())
    case = draw(st.sampled_from([str.upper, str.lower, str.title]))
    has_commas, has_quotes, has_floats = flip(), flip(), flip()
    rows = [[*map(case, HEADER), "note"]]
    for rank, group, operation, sequence, start, end, peer in draw(st.randoms()).sample(ROWS, len(ROWS)):
        cells = [
            rank,
            group,
            case(operation),
            sequence,
            start,
            end,
            peer + ".0" * bool(peer and has_floats),
            "x",
        ]
        rows.append([cell.replace(".", ",") if has_commas else cell for cell in cells])
    order = draw(st.permutations(range(8)))
    quote = '"' * (has_quotes or (has_commas and separator == ","))
    lines = [(separator + " " * flip()).join(quote + row[i] + quote for i in order) for row in rows[:1]]
    lines += [separator.join(quote + row[i] + quote for i in order) for row in rows[1:]]
    for extra in draw(
        st.lists(st.sampled_from(["", separator * 7, "  ", "# a comment", lines[0]]), max_size=3)
    ):
        lines.insert(draw(st.integers(1, len(lines))), extra)
    title = draw(st.sampled_from([[], ["Run 7; rank, start and end", ""], [f"sep={separator}"], ['"Müller']]))
    newline = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    data = (newline.join(title + lines) + newline * flip()).encode(
        draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    )
    return gzip.compress(data) if flip() else data


def test_the_clean_file(save):
    assert verdict(analyze(save(CLEAN))) == [("straggler", [1], "unknown")]


@seeded
@given(saved_by_somebody())
def test_every_way_of_saving_gives_the_clean_files_calls(save, data):
    assert event_table.read(save(data)) == event_table.read(save(CLEAN))


@seeded
@given(st.integers(0, 10**15), st.sampled_from([".,", ",.", ", ", ".'", ".", ","]))
def test_numbers_with_any_separators(millionths, marks):
    text = f"{millionths // 10**6:,}".replace(",", marks[1:]) + f"{marks[0]}{millionths % 10**6:06}"
    assert csv_reader.possible_marks(text) == [marks[0]]
    assert csv_reader.parse_number(text, marks[0]) == millionths / 10**6


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0,g,ALLREDUCE,0,1,5,2,5,", "decimal comma"),
        ("0,g,ALLREDUCE", "3 cells"),
        ("Total,,,,,,", "rank is 'Total'"),
        ("-1,g,ALLREDUCE,0,1.5,2.5,", "rank is '-1'"),
        ("0,,ALLREDUCE,0,1.5,2.5,", "group is empty"),
        ("0,g,SEND,0,1.5,2.5,", "peer of a SEND"),
        ("0,g,ALLREDUCE,0.5,1.5,2.5,", "sequence is '0.5'"),
        ("0,g,ALLREDUCE,0,inf,2.5,", "start is 'inf'"),
        ('0,g,ALLREDUCE,0,"1,5",2.5,', "decimal point in all rows"),
        ("0,g,ALLREDUCE,0,1798171200000,,", "must be in seconds"),
        ("0,g,ALLREDUCE,0,2.5,1.5,", "before the start"),
        (",".join([*ROWS[0][:4], "7", "8", ROWS[0][6]]), "already has another row"),
    ],
)
def test_a_wrong_row_is_named_with_its_cause(save, row, cause):
    lines = CLEAN.splitlines(keepends=True)
    assert re.search(f"line 4: .*{cause}", refusal(save("".join([*lines[:3], f"{row}\n", *lines[3:]]))))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (gzip.compress(b"", mtime=0), "is empty"),
        (as_text([]), "no rows"),
        ("rank,group,oper", "cut off"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:30], "cut off"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-8] + bytes(8), "damaged"),
        ("rank,group,operation,sequence,begin,end\n", "line 1: the header lacks start"),
        ("rank,group,operation,sequence,start,end,Start\n", "two columns are called start"),
        (
            as_text([["0", "g", "BARRIER", "0", "1,250", "1,500", ""]], ";"),
            "line 2: '1,250' may have decimals",
        ),
        ("name,age\nAda,36\n", "is no input of a known kind"),
        (b"\x89PNG\r\n" + bytes(100_000), "too long|is no input of a known kind"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_table_gets_one_line(save, content, cause):
    assert re.search(cause, refusal(save(content)))


def test_a_path_that_leads_nowhere(tmp_path):
    assert "No such file" in refusal(tmp_path / "job.csv")
    assert "is no input of a known kind" in refusal(tmp_path)


def test_a_table_that_is_too_large(save, monkeypatch):
    monkeypatch.setattr(csv_reader, "MAX_LINES", 100)
    assert "too large: the limit is 100 lines" in refusal(save(CLEAN))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("fault", "found"), [(faults.nothing, []), (faults.sleeps(0.05, 2), [[2]])])
def test_what_is_left_of_a_cut_off_file_is_used_and_the_report_says_so(save, pack, fault, found):
    rows = sorted(rows_of(shapes.ddp(fault, seconds=20)), key=lambda row: float(row[4]))
    data = pack(as_text(rows).encode())
    report = analyze(save(data[: data.index(b"\n", len(data) // 2) + 9]))
    assert [finding["ranks"] for finding in report["findings"]] == found
    assert report["state"] != "healthy"
    assert "cut off at line" in report["notes"][0]


@seeded
@given(st.randoms(), st.booleans())
def test_no_cut_blames_a_healthy_rank(save, chance, is_shuffled):
    text = as_text(chance.sample(ROWS, len(ROWS)) if is_shuffled else ROWS)
    data = gzip.compress(text.encode())
    report = report_or_none(save(data[: chance.randrange(len(data))]))
    assert report is None or all(finding["ranks"] in ([], [1]) for finding in report["findings"])


@seeded
@given(st.one_of(damaged(CLEAN.encode()), damaged(gzip.compress(CLEAN.encode(), mtime=0)), st.binary()))
def test_no_damage_gives_a_traceback(save, data):
    report_or_none(save(data))


@seeded
@given(
    st.lists(
        st.tuples(
            st.integers(0, 3),
            st.sampled_from("ab"),
            st.sampled_from(["ALLREDUCE", "BROADCAST", "SEND", "RECV", "new"]),
            st.integers(0, 3),
            st.integers(-3, 9),
            st.sampled_from(["", 9, 12]),
            st.integers(0, 4),
        ),
        min_size=1,
        unique_by=lambda row: (row[0], row[1], row[3]),
    )
)
def test_any_valid_table_gives_a_report(save, rows):
    assert report_or_none(save(as_text([list(map(str, row)) for row in rows])))


def test_a_long_input_shows_progress(save, monkeypatch, capsys):
    monkeypatch.setattr(output, "PROGRESS_DELAY_SECONDS", 0)
    main(["analyze", str(save(CLEAN))])
    assert re.match(r"collexport: analysing, \d+%\n", capsys.readouterr().err)


@pytest.mark.parametrize(("lost_rows", "state"), [(1, "healthy"), (50, "unknown")])
def test_a_table_that_is_cut_off_between_two_rows_of_a_rank(tmp_path, lost_rows, state):
    rows = [f"{rank},world,ALLREDUCE,{step},{step}.1,{step}.2\n" for rank in range(4) for step in range(200)]
    (path := tmp_path / "events.csv").write_text("rank,group,operation,sequence,start,end\n")
    path.write_text(path.read_text() + "".join(rows[:-lost_rows]))
    report = analyze(path)
    assert (report["state"], "rows of rank 3 end" in " ".join(report["notes"])) == (state, state == "unknown")
