"""Clients fetch winners from a service on loopback, as fast as they can, while it runs a job.

    python benchmarks/service_load.py [--clients 32] [--seconds 30] [--winners 200]

Every request fetches the whole export, with no ETag. The winners are made up.
"""

import argparse
import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import quantiles

from autotune import backends
from autotune.ops.matmul.problem import Matmul
from autotune.results import STOCK, Entry, State
from autotune.store import exchange
from autotune.store.database import open_store

# Enough to outlast the measurement on any device.
JOB = {"problems": [[m, 64 * n, 512] for m in (2, 4, 8) for n in range(4, 100)]}


def fill(path, count):
    here = backends.current()
    problems = (Matmul(1 + index % 16, 64 * (1 + index // 16), 4096) for index in range(count))
    with open_store(path) as store:
        store.merge(
            Entry(here.device, here.environment, p, STOCK, "", State.CONFIRMED, 9, 9, 1, 1, 1)
            for p in problems
        )


def connect(port):
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30))


def ask(port, path, body=None):
    with connect(port) as connection:
        method, text = ("POST", json.dumps(body)) if body else ("GET", None)
        connection.request(method, path, text, {"Content-Type": "application/json"})
        return json.load(connection.getresponse())


def fetch_until(port, deadline):
    """Each good request's seconds, the number of bad ones, and the last body."""
    times, errors, body = [], 0, b""
    with connect(port) as connection:
        while (began := time.monotonic()) < deadline:
            try:
                connection.request("GET", "/winners")
                response = connection.getresponse()
                body, good = response.read(), response.status == 200
            except (OSError, http.client.HTTPException):
                connection.close()
                good = False
            if good:
                times.append(time.monotonic() - began)
            errors += not good
    return times, errors, body


def measure(port, options):
    path = f"/jobs/{ask(port, '/jobs', JOB)['id']}"
    while not ask(port, path)["finished"]:
        time.sleep(0.2)
    deadline = time.monotonic() + options.seconds
    with ThreadPoolExecutor(options.clients) as pool:
        results = list(pool.map(lambda _: fetch_until(port, deadline), range(options.clients)))
    job, times = ask(port, path), [each for result in results for each in result[0]]
    errors, body = sum(result[1] for result in results), results[0][2]
    cuts = quantiles(times, n=100)
    print(
        f"{backends.current().device}: {options.clients} clients for {options.seconds} s, "
        f"{len(exchange.loads(body).winners)} winners in {len(body) / 1000:.0f} kB\n"
        f"{len(times):,} requests, {errors} errors, {len(times) / options.seconds:,.0f} a second, "
        f"median {cuts[49] * 1e3:.1f} ms, 99th percentile {cuts[98] * 1e3:.1f} ms\n"
        f"the job is {job['state']}, with {job['finished']} of {job['total']} problems finished"
    )
    return errors == 0 and job["state"] == "running"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in (("clients", 32), ("seconds", 30), ("winners", 200)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tuning.db")
        fill(path, options.winners)
        command = [sys.executable, "-m", "autotune", "serve", "--port", "0", "--db", path]
        variables = os.environ | {"MLX_AUTOTUNE_TOKEN": ""}
        with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as service:
            try:
                return measure(int(service.stderr.readline().rpartition(":")[2]), options)
            finally:
                service.terminate()


if __name__ == "__main__":
    sys.exit(not main())
