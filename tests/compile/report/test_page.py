"""The page that `profile --report` writes. Only the GPU is pretended."""

import html.parser
import re

import pytest

from tests.pretend.session import Session
from tests.pretend.worker import MODEL

WORKLOAD = """name,op,m,n,k
fixed,gemm,256,256,256
broken,gemm,264,256,256
ranged,gemm,tokens=250..256,256,256
guessed,gemm,?,256,256
empty,gemm,0,256,256
"""


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += f" {data.strip()}"


@pytest.fixture
def session(tmp_path):
    session = Session(tmp_path)
    session.env = session.env_with_module("torch", "import types\ncuda = types.SimpleNamespace(is_available=bool)\n")
    return session


def test_the_page_explains_everything_and_holds_no_markup_from_outside(session, tmp_path):
    (tmp_path / "layers.csv").write_text(WORKLOAD)
    done = session.run("profile", tmp_path / "layers.csv", "--report", tmp_path / "report.html")
    assert done.returncode == 1 and "Error: broken" in done.stderr
    page, winner = (
        Page((tmp_path / "report.html").read_text()),
        session.profile("gemm", "m=256", "n=256", "k=256")["gemm"],
    )

    assert MODEL in page.text and "<script>outputs</script> are wrong" in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "link", "img", "iframe"}
    assert all(attributes.get("href", "#").startswith("#") for _, attributes in page.tags)
    charts = [attributes["aria-label"] for tag, attributes in page.tags if tag == "svg"]
    assert charts == [*["Times compared"] * 2, "Roofline", *["Spread of the candidates"] * 2, "Time by size"]
    floor = 3 * 256 * 256 * 2 / 3e6
    assert re.search(rf"fixed +{winner['microseconds']:.1f} +{floor:.1f} ", page.text)
    assert f"out of {len(winner['trials'])} timed" in page.text
    assert "no baselines, because this PyTorch finds no GPU" in page.text
    assert page.text.count("chosen without a measurement") == 2


def test_what_cannot_be_explained_is_refused_before_the_search(session, tmp_path):
    (tmp_path / "mine.html").write_text("<p>Mine.</p>")
    words = ("profile", "gemm", "m=256", "n=256", "k=256")
    assert "mine.html exists and is not a report" in session.run(*words, "--report", tmp_path / "mine.html").stderr
    assert "Error: baseline: this PyTorch finds no GPU" in session.run(*words, "--baseline").stderr
    assert session.requests() == []


def test_the_page_and_the_tables_describe_paged_attention(session, tmp_path):
    fields = "name=served batch=2 seq_q=1 seq_kv=512 heads=4 head_dim=64 page_size=16 pages=? kv_dtype=fp8 lse=true"
    score = "where(k_index < 4, score, score * gain)"
    words = ("attention", *fields.split(), f"score={score}", "operands=gain=h")
    session.env["COLUMNS"] = "400"
    done = session.run("profile", *words, "--effort=first", "--report", tmp_path / "report.html")
    assert done.returncode == 0 and "served" in done.stdout, done.stderr
    for text in (Page((tmp_path / "report.html").read_text()).text, session.run("cache", "list").stdout):
        assert all(part in text for part in ("page_size=16, pages=?", "float8_e4m3 cache", score, "lse")), text
