import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from matplotlib.figure import Figure

from autotune import backends
from autotune.backends.device import Device, Environment
from autotune.cli.commands.report import report
from autotune.errors import AutotuneError
from autotune.lm.verdicts import with_cache
from autotune.ops import registry
from autotune.ops.matmul.problem import Matmul
from autotune.ops.problem import LARGEST_SIZE
from autotune.report import plots, summary, wording
from autotune.report.web_page import Service, render, render_error, render_job
from autotune.results import Config, State, Status, Strategy
from autotune.search.outcome import Outcome, Reason, as_record
from autotune.store.database import open_store
from autotune.store.jobs import Job, JobState
from tests.browser import measure, visit
from tests.command import here
from tests.store.samples import TRIALS, WINNERS, every_operation, trial, verdict, winner
from tests.winners import made_up

HOSTILE = '</td></svg>"><script>document.title="run"</script><img src=x> $\\frac$ {{7*7}}'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(source)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += f" {data}"


@pytest.fixture
def written(db, tmp_path):
    def write(winners=(), trials=(), workload=None, verdicts=()):
        if winners or trials or verdicts:
            with open_store(db) as store:
                store.merge(winners, trials, verdicts)
        report(str(tmp_path / "report.html"), workload)
        return tmp_path / "report.html"

    return write


def test_an_empty_database(written, db):
    assert "Nothing is tuned yet" in written().read_text()
    assert not db.exists()


def test_only_a_page_is_overwritten(tmp_path):
    with pytest.raises(AutotuneError, match=r"end its name in \.html"):
        report(str(tmp_path / "results.json"))


def test_several_devices_in_one_file_that_asks_for_nothing(written):
    sweep = [made_up(Matmul(m, 64, 128), "upcast") for m in (1, 4, 100)]
    stale = replace(made_up(Matmul(2, 8, 8), "upcast"), environment=Environment("0.1"))
    source = written([*WINNERS, *sweep, stale], TRIALS).read_text()
    page = Page(source)
    assert page.text.index("this machine") < page.text.rindex("Test CPU")
    assert page.tags.count("svg") == 2 + 1 + 1
    for words in ("3 of 3", "1.90 to 2.10", "mlx changed from 0.1", "under_floor", "65\u2013128"):
        assert words in page.text
    assert page.links and all(link.startswith(("#", "data:")) for link in page.links)
    assert not re.search(r"url\((?!#)|@import", source)


def test_time_saved(written, tmp_path):
    workload = tmp_path / "calls.csv"
    workload.write_text("m,n,k,calls\n100,8,8,1000\n120,8,8,500\n1,8,8,7\n2,8,8,3\n")
    unconfirmed = replace(made_up(Matmul(2, 8, 8), "upcast"), state=State.UNCONFIRMED)
    file = written([made_up(Matmul(128, 8, 8), "upcast"), unconfirmed], workload=[str(workload)])
    text = Page(file.read_text()).text
    assert "1,500 of the workload's 1,510 calls" in text
    assert "30.0 ms with stock MLX, and 15.0 ms less" in text


def test_each_models_tokens_a_second_lead(written):
    local = {"device": backends.current().device, "environment": backends.current().environment}
    verdicts = [
        verdict(**local, name="/home/ann/models/tiny"),
        verdict(**local, name="/home/ann/models/tiny", tokens=4, way=Strategy.STOCK),
        verdict(device=local["device"], model="old", rates=((Strategy.REPLAY, 777.0),)),
    ]
    text = Page(written([made_up(Matmul(1, 8, 8))], verdicts=verdicts).read_text()).text
    headline = "150.0 tokens/s \u2026/tiny, decode: 1.50\u00d7 stock"
    assert text.index(headline) < text.index("4 tokens a step") < text.index("best speed-up")
    assert "777.0 tokens/s" not in text and "stale" in text and "ann" not in text.split()
    assert "model speed-up stock tuned replay note" in text


def test_every_strategy_that_was_raced_has_a_column(written):
    rates = tuple(zip(Strategy, (100, 200, 300, 400), strict=True))
    raced = verdict(way=Strategy.GRAPH, rates=rates)
    text = Page(written([made_up(Matmul(1, 8, 8))], verdicts=[raced]).read_text()).text
    assert "model speed-up stock tuned replay graph note" in text
    assert "100.0 200.0 300.0 400.0" in text


def test_every_operation_is_drawn_and_listed(written):
    entries = every_operation()
    text = Page(written(entries).read_text()).text
    assert text.count("Speed-up of ") == len(registry.every())
    assert all(f"{e.problem.shape} {e.problem.kind}" in text for e in entries)


def test_the_page_has_the_figures_that_show_prints(written, tmp_path):
    (tmp_path / "calls.csv").write_text("m,n,k,calls\n1,8,8,1000")
    entry = replace(made_up(Matmul(1, 8, 8), "split_k", parts=4), stock_us=40.0, tuned_us=19.0)
    text = Page(written([entry], workload=[str(tmp_path / "calls.csv")]).read_text()).text
    assert re.search(r"40.0 +19.0 +2.00x", here("show").stdout)
    assert "2.00\u00d7 1.90 to 2.10 40.00 19.00" in text and "parts=4" in text
    assert "21.0 ms less" in text


def test_the_best_speed_up_says_what_it_is_of(written):
    experts = winner(registry.every()["experts"].examples[0], speedup=9.0)
    text = Page(written([winner(), experts]).read_text()).text
    assert f"9.00\u00d7 best speed-up of one call, among expert products: {experts.problem}" in text


def test_no_two_models_have_one_label():
    names = ["/home/ann/llama/4bit", "/home/ann/qwen/4bit", "org/m", "org/m", "/home/ann/x/y"]
    verdicts = [verdict(model=f"d{index}", name=name) for index, name in enumerate(names)]
    expected = ["\u2026/llama/4bit", "\u2026/qwen/4bit", "org/m #d2", "org/m #d3", "\u2026/y"]
    assert list(wording.labels([*verdicts, verdicts[0]]).values()) == expected
    both = wording.labels([verdict(model="d"), verdict(model=with_cache("d", 8))])
    assert list(both.values()) == ["org/model", "org/model, 8-bit cache"]


def test_an_imported_export_names_its_models_and_their_rates(written, tmp_path):
    with open_store(tmp_path / "other.db") as store:
        store.merge([winner()], [], [verdict(name="org/model (llama, 4-bit)", context=4000)])
    here("export", tmp_path / "shipped.json", "--no-trials", "--db", tmp_path / "other.db")
    here("import", tmp_path / "shipped.json")
    headline = "150.0 tokens/s org/model (llama, 4-bit), decode after 4,000 tokens: 1.50\u00d7"
    assert headline in Page(written().read_text()).text


def job_of(problem, result):
    records = {problem.key: problem.to_workload_row(1000)}
    return Job({}, records, {problem.key: result}, JobState.DONE, id=7)


def test_a_jobs_page_has_only_its_own_figures(db):
    entry = made_up(Matmul(1, 8, 8), "upcast")
    outcomes = (Outcome(entry.problem, Reason.FAILED, entry=each) for each in (entry, None))
    jobs = [job_of(entry.problem, as_record(outcome)) for outcome in outcomes]
    with open_store(db) as store:
        store.put_entry(replace(entry, tuned_us=5.0, speedup=4.0))
        tuned, untuned = (Page(render_job(store, Service("", False, [job]))).text for job in jobs)
    assert "2.00\u00d7" in tuned and "20.0 ms with stock MLX, and 10.0 ms less" in tuned
    assert "0 of 1 problems" in untuned and "time saved" not in untuned


def test_a_services_page_stays_as_the_reader_left_it(db, tmp_path):
    entry = made_up(Matmul(1, 8, 8), "upcast")
    jobs = [job_of(entry.problem, as_record(Outcome.failure(entry.problem, "")))] * 6
    with open_store(db) as store:
        source = render(store, backends.current(), service=Service("", False, jobs, live=False))
        job_page = render_job(store, Service("", False, jobs[:1], live=False))
    assert "?job=7&live=false" in Page(source).links and "?live=false" in Page(job_page).links
    (tmp_path / "page.html").write_text(source)
    folds = """[...page.querySelectorAll("details")].map((fold) => fold.open)"""
    click = """page.querySelectorAll("summary").forEach((summary) => summary.click())"""
    assert measure(tmp_path / "page.html", folds, [800], before_reload=click) == [[False, True]]


def test_the_401_page_says_where_the_token_goes():
    assert "the token as the password" in Page(render_error(401, "no token")).text
    assert "password" not in render_error(404, "no job")


@pytest.mark.parametrize(
    "text, shown",
    [
        ("/Users/Ann Lee/src/a.metal:3: error", "\u2026/a.metal:3: error"),
        ('File "/home/ann/x/y.py", in /home/bo', 'File "\u2026/y.py", in ~'),
        ("cannot open /var/tmp/k.cu for q4/g64", "cannot open \u2026/k.cu for q4/g64"),
    ],
)
def test_no_folder_is_named(written, text, shown):
    assert wording.without_folders(text) == shown
    assert shown in Page(written(trials=[trial(status=Status.CRASH, detail=text)]).read_text()).text


def test_nothing_is_cut_off_on_a_phone_a_laptop_or_paper(written):
    params = Config.of("cuda_skinny", {f"parameter_{index}": 128 for index in range(9)})
    sweep = [winner(Matmul(m, 151936, 8192), config=params) for m in (*range(1, 17), 99, 2**20)]
    failed = trial(status=Status.COMPILE, detail="x" * 300)
    file = written([*WINNERS, *sweep, *every_operation()], [failed], verdicts=[verdict()])
    beyond = """[...page.querySelectorAll("main *:not(svg *)")].filter((part) =>
        part.getBoundingClientRect().right > page.documentElement.clientWidth
        || part.clientWidth && part.scrollWidth > part.clientWidth + 1).length"""
    label = """getComputedStyle(page.querySelector("td.gain small"), "::before").content"""
    found = measure(file, f"[{beyond}, {label}]", (390, 700, 800, 1280))
    cut_off, labels = zip(*found, strict=True)
    assert cut_off == (0,) * 4 and ["95%" in each for each in labels] == [True, True, False, False]


def test_failures_are_grouped_under_the_newest():
    old, new = (trial(status=Status.CRASH, created=f"2026-01-0{day}") for day in (1, 2))
    (only,) = summary.summarise([], [old, new], [], backends.current())
    assert only.failures == ((new, 2),)


def test_text_stays_text_in_a_browser(written):
    origin = {"device": Device("cpu", HOSTILE, HOSTILE, 1), "environment": Environment(HOSTILE)}
    failed = trial(status=Status.CRASH, detail=HOSTILE, **origin)
    file = written([winner(**origin), winner(Matmul(8, 256, 1024), **origin)], [failed])
    dom, console = visit(file.as_uri())
    page = Page(dom)
    assert page.text.count(HOSTILE) == 4
    assert not {"script", "img"} & {*page.tags} and page.tags.count("svg") == 2
    # The page's own policy would log any request here.
    assert console == []


def test_a_plots_label_stays_text():
    def draw():
        figure = Figure()
        figure.suptitle(HOSTILE)
        return figure

    page = Page(plots.svg(draw))
    assert HOSTILE in page.text and "script" not in page.tags


def test_any_figure_that_import_allows_can_be_drawn(written):
    names = ("speedup", "low", "high", "stock_us", "tuned_us", "floor_us")
    extremes = [
        winner(Matmul(m, LARGEST_SIZE, 1), **dict.fromkeys(names, value))
        for m, value in ((1, 0.0), (2, 5e-324), (LARGEST_SIZE, 1.7e308))
    ]
    assert Page(written(extremes).read_text()).tags.count("svg") == 2


@pytest.mark.slow
def test_thousands_of_entries(written):
    many = [winner(Matmul(m, 64 * n, 4096)) for m in range(1, 17) for n in range(1, 401)]
    source = written(many).read_text()
    assert "48 of 400 shapes" in source and "The first 5,000 are listed" in source
    assert len(source) < 4 * 2**20
