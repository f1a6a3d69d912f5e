"""A throwaway PostgreSQL server on loopback. Each worker starts one, when a test asks for it."""

import os
import pwd
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

# It needs escaping in a URL, and is easy to look for in output.
PASSWORD = "s3cret@/word"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _binaries():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = debian[-1] if debian else shutil.which("initdb")
    if not initdb:
        pytest.skip("needs PostgreSQL's server binaries: apt-get install postgresql")
    return Path(initdb).parent


@pytest.fixture(scope="session")
def postgres_server():
    """The URL of a running server, without a database name."""
    pytest.importorskip("psycopg", reason="needs psycopg: install the extra `postgres`")
    binaries, port = _binaries(), free_port()
    # Not pytest's folder, which the server's own user may be unable to enter.
    with tempfile.TemporaryDirectory(prefix="autotune-postgres-") as folder:
        account = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)

        def run(program, *arguments):
            command = [binaries / program, "-D", "data", *arguments]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **account)
            assert done.returncode == 0, done.stdout + done.stderr

        secret = Path(folder, "password")
        secret.write_text(PASSWORD)
        secret.chmod(0o644)
        access = ("--username=tuner", "--auth=scram-sha-256", f"--pwfile={secret}")
        run("initdb", *access, "--encoding=UTF8", "--no-locale", "--no-sync")
        options = f"-h 127.0.0.1 -p {port} -c unix_socket_directories='' -c fsync=off"
        run("pg_ctl", "-l", "log", "-o", options, "-w", "start")
        try:
            yield f"postgresql://tuner:s3cret%40%2Fword@127.0.0.1:{port}"
        finally:
            run("pg_ctl", "-m", "immediate", "-w", "stop")


@pytest.fixture
def postgres_url(postgres_server):
    """The URL of an empty database."""
    name = f"test_{secrets.token_hex(6)}"
    execute(f"{postgres_server}/postgres", f"CREATE DATABASE {name}")
    return f"{postgres_server}/{name}"


def execute(url, statement):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(statement)
