import sys

import pytest

from autotune import backends, locations
from autotune.ops.matmul.problem import Matmul
from autotune.store.database import open_store
from autotune.store.snapshot import read_entries
from tests.postgres import execute
from tests.service.running import EASY_JOB, command, serving
from tests.winners import made_up

SHAPE = ("1x256x256", "--bits", "4", "--dtype", "float16")


def test_a_teams_store_is_served_and_pulled(postgres_url, tmp_path, db):
    known = made_up(Matmul(1, 8, 8))
    with open_store(postgres_url) as store:
        store.put_entry(known)
    with serving(postgres_url, tmp_path) as service:
        job = service.wait(service.submit({"problems": ["1x8x8"]}), "done")
        assert job["results"][0]["note"] == "already tuned"
        said = service.http.get("/").text
        execute(postgres_url, "DROP TABLE trials")
        broken = service.http.get("/jobs")
        assert broken.status_code == 503 and "tuner:***@" in broken.text
        execute(postgres_url, "CREATE TABLE trials ()")
    said += broken.text + service.log.read_text() + command("pull", "--db", postgres_url)
    assert read_entries(locations.default_database(), known.device) == [known]
    assert "s3cret" not in said and not db.exists()


def test_tuning_into_a_teams_store_points_to_pull(postgres_url):
    assert "`pull`" in command("tune", "1x8x8", "--budget", "1", "--db", postgres_url)
    assert "run `pull` first" in command("bench", "--db", postgres_url, status=2)


@pytest.mark.slow
def test_two_services_share_one_queue(postgres_url, tmp_path):
    with serving(postgres_url, tmp_path) as one, serving(postgres_url, tmp_path) as other:
        number = one.submit(EASY_JOB)
        assert other.submit(EASY_JOB) == number
        other.wait(number, "done")
    with open_store(postgres_url) as store:
        tried = [trial.config for trial in store.trials(backends.current().device)]
    assert tried and len(tried) == len(set(tried))


@pytest.mark.slow
def test_every_command_works_and_none_shows_the_password(postgres_url, tmp_path):
    export = tmp_path / "out.json"
    storing = [
        ("tune", *SHAPE),
        ("show",),
        ("export", export),
        ("import", export),
        ("revalidate",),
        ("report", tmp_path / "out.html"),
        ("pull",),
    ]
    dispatching = [("explain", *SHAPE), ("bench", *SHAPE), ("run", "--", sys.executable, "-c", "")]
    for name, *arguments in storing + dispatching:
        assert "s3cret" not in command(name, "--db", postgres_url, *arguments)
    wrong = postgres_url.replace("word", "guess")
    for name, *arguments in [*storing, ("serve", "--port", 0)]:
        said = command(name, "--db", wrong, *arguments, status=2)
        assert "tuner:***@" in said and "s3cret" not in said
    assert "s3cret" not in export.read_text() + (tmp_path / "out.html").read_text()
