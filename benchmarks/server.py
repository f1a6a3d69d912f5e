"""Loads mlx-lm's own server with ragged users on loopback, in stock MLX and then under `run`.

    mlx-autotune tune --model benchmarks/llama-3-8b --bits 4
    python benchmarks/server.py benchmarks/llama-3-8b

The weights are random and 4-bit, and the tokenizer is made up. Each server answers one request
before the clock starts, so every capture for a batch is timed. The slowest token is the longest
wait between two tokens of one reply. `run` prints how many steps it replayed.

On a new machine the first run is spent on compiling kernels, which are then kept. Time the second.
"""

import argparse
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import ThreadingHTTPServer
from itertools import pairwise
from threading import Thread

import httpx
import numpy as np

# The words that a prompt is drawn from, which even a tiny model has.
WORDS = 90


def made_up_tokenizer(size):
    """Give one word for each token. It streams as Llama 3's does, and never ends a reply."""
    from mlx_lm.tokenizer_utils import BPEStreamingDetokenizer, TokenizerWrapper
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(size)}, "w0"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.WhitespaceSplit(), decoders.ByteLevel()
    fast = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    return TokenizerWrapper(fast, BPEStreamingDetokenizer)


def serve(name):
    """Print the server's port, and serve until standard input ends."""
    import mlx.core as mx
    from mlx_lm import server
    from mlx_lm.models.cache import LRUPromptCache

    from autotune.bench import loading
    from autotune.ops.formats import Quantization

    def load(*arguments, **keywords):
        model = loading.load(loading.ModelSpec(name, packing=Quantization())).model
        return model, made_up_tokenizer(model(mx.zeros((1, 1), mx.int32)).shape[-1]), {}

    def run(host, port, provider):
        generator = server.ResponseGenerator(provider, LRUPromptCache())
        handler = partial(server.APIHandler, generator, system_fingerprint="benchmark")
        with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http:
            Thread(target=http.serve_forever, daemon=True).start()
            print(http.server_port, flush=True)
            sys.stdin.read()
            http.shutdown()
        generator.stop_and_join()

    server.load, server.run = load, run
    server.APIHandler.log_message = lambda *arguments: None
    # Every user connects at once.
    ThreadingHTTPServer.request_queue_size = 128
    sys.argv = ["mlx_lm.server", "--model", name, "--log-level", "ERROR"]
    server.main()


def reply(client, draw, longest):
    """Ask for one completion, and give the time at which each of its tokens came."""
    words = (f"w{draw.randrange(WORDS)}" for _ in range(draw.randint(longest // 8, longest)))
    body = {"prompt": " ".join(words), "max_tokens": draw.randint(longest // 4, longest)}
    with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        events = response.raise_for_status().iter_lines()
        return [time.perf_counter() for line in events if '"text": "w' in line]


def measure(command, options):
    """Give the times of each reply's tokens, in seconds from the start."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        url = f"http://127.0.0.1:{int(process.stdout.readline())}"
        with httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
            reply(client, random.Random(-1), options.longest)
            began = time.perf_counter()

            def user(seed):
                draw = random.Random(seed)
                while time.perf_counter() < began + options.seconds:
                    yield np.array(reply(client, draw, options.longest)) - began

            with ThreadPoolExecutor(options.users) as pool:
                users = pool.map(list, map(user, range(options.users)))
                return [times for replies in users for times in replies]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--users", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=10, help="for which tokens are counted")
    parser.add_argument("--longest", type=int, default=128, help="tokens in a prompt or a reply")
    parser.add_argument("--fuse", action="store_true", help="replay, whatever the verdict")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.model)
        return
    stock = [sys.executable, __file__, options.model, "--serve"]
    under_run = [sys.executable, "-m", "autotune", "run", *["--fuse"] * options.fuse, "--", *stock]
    for title, command in (("stock", stock), ("run", under_run)):
        replies = measure(command, options)
        rate = sum((times <= options.seconds).sum() for times in replies) / options.seconds
        if not rate:
            print(f"{title}: no token came in time, as when kernels compile; run this again")
            continue
        waits = [later - earlier for times in replies for earlier, later in pairwise(times)]
        median, rare, slowest = 1e3 * np.percentile(waits, [50, 99, 100])
        print(
            f"{title}: {rate:.0f} tokens/s; between tokens {median:.1f} ms at the median, "
            f"{rare:.0f} ms at the 99th percentile and {slowest:.0f} ms at the slowest",
            flush=True,
        )


if __name__ == "__main__":
    main()
