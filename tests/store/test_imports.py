import json
import os
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.errors import AutotuneError
from autotune.results import Config, State
from autotune.store import exchange, rows
from autotune.store.exchange import Export, dumps, loads, read_export
from tests.store.samples import LIMITS, trial, verdict, winner

CLEAN = dumps([winner(), winner()], [trial(), trial()])
KEYS = [key for kind in ("winners", "trials") for key in json.loads(CLEAN)[kind][0]]
EXPECTED = Export((winner(), winner()), (trial(), trial()))
UNKNOWN = [
    ({"params": {"parts": 3}}, "parts=3 is outside the space"),
    ({"params": {"parts": 4, "more": 1}}, "the parameters of split_k"),
    ({"kernel": "retired"}, "no family 'retired'"),
    ({"kernel": "stock"}, "no family 'stock'"),
    ({"backend": "rocm", "kernel": "stock", "params": {}}, "unknown back end"),
]
MALFORMED = [
    ({"params": {"parts": "4; asm()"}}, "params must be"),
    ({"params": {"parts": True}}, "params must be"),
    ({"params": {"parts": 4.5}}, "params must be"),
    ({"params": {"x\n#define y": 4}}, "params must be"),
    ({"kernel": "split_k\n"}, "kernel must be"),
    ({"kernel": "../os"}, "kernel must be"),
    ({"device": "\x1b[2J"}, "device must be"),
    ({"device": "\udc80"}, "device must be"),
    ({"mlx": "x" * 257}, "mlx must be"),
    ({"stock_us": float("nan")}, "stock_us must be"),
    ({"stock_us": 10**400}, "stock_us must be"),
    ({"error": -1}, "error must be"),
    ({"cores": 2**31}, "cores must be"),
    ({"created": "yesterday"}, "created must be"),
    ({"created": "0001-01-01T00:00+05:00"}, "created must be"),
    ({"dtype": "int8"}, "unknown dtype"),
    ({"bits": 7}, "bit width"),
    ({"op": "addmm"}, "op is 'addmm'"),
    ({"alpha": 2}, "'alpha' is not part"),
]


def edited(kind, change, **head):
    document = json.loads(CLEAN) | head
    document[kind][1] |= change
    return json.dumps(document).encode()


def refusal(data):
    with pytest.raises(AutotuneError) as raised:
        loads(data)
    assert str(raised.value).isprintable() and len(str(raised.value)) < 250
    return str(raised.value)


@pytest.mark.parametrize("kind", ["winner", "trial"])
@pytest.mark.parametrize("change, cause", MALFORMED)
def test_a_malformed_entry_is_named_even_in_an_old_export(kind, change, cause):
    message = refusal(edited(f"{kind}s", change, spaces="older"))
    assert f"{kind} 2: " in message and cause in message


@pytest.mark.parametrize("change, cause", UNKNOWN)
def test_an_unknown_config_is_never_current(change, cause):
    for state in ("confirmed", "unconfirmed"):
        assert cause in refusal(edited("winners", change | {"state": state}))
    assert loads(edited("winners", change | {"state": "stale"})).winners[1].state is State.STALE
    old = loads(edited("winners", change, spaces="older"))
    assert [entry.state for entry in old.winners] == [State.CONFIRMED, State.STALE]


def test_an_unknown_operation_is_passed_over():
    with pytest.warns(RuntimeWarning, match="passed over 1 .* 'fft'"):
        contents = loads(edited("winners", {"op": "fft", "points": 8}))
    assert contents == replace(EXPECTED, winners=(winner(),))


def test_an_entry_for_a_part_of_its_range_is_stale():
    part = edited("winners", {"m": 100, "m_low": 90, "m_high": 100})
    assert [entry.state for entry in loads(part).winners] == [State.CONFIRMED, State.STALE]


@pytest.mark.parametrize(
    "limits",
    [{"LD_PRELOAD": 1}, {"MLX_MAX_OPS_PER_BUFFER": "8; x"}, {"MLX_MAX_MB_PER_BUFFER": -1}, []],
)
def test_a_verdict_sets_only_the_limits_of_a_command_buffer(limits):
    raced = verdict(limits=LIMITS, context=4096)
    document = json.loads(text := dumps([], [], [raced]))
    assert loads(text.encode()).verdicts == (raced,)
    document["verdicts"][0]["limits"] = limits
    assert "verdict 1: limits must be" in refusal(json.dumps(document).encode())


def test_a_trial_of_a_point_that_is_gone_is_history():
    kept = loads(edited("trials", {"params": {"parts": 3}})).trials[1]
    assert kept == replace(trial(), config=Config.of("split_k", {"parts": 3}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_saved_again_reads_the_same(encoding):
    text = json.dumps(json.loads(CLEAN, parse_int=float), indent="\t", sort_keys=True)
    assert loads(text.replace("\n", "\r\n").encode(encoding)) == EXPECTED


@pytest.mark.parametrize(
    "created", ["2026-01-10T05:30:00+05:30", "2026-01-09 19:00-0500", "2026-01-10T00:00Z"]
)
def test_a_time_in_any_spelling_is_the_same_moment(created):
    for kind in ("winners", "trials"):
        assert loads(edited(kind, {"created": created})) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_an_accented_name_is_read_in_any_encoding(encoding):
    text = CLEAN.replace("Test CPU", "Générique")
    assert loads(text.encode(encoding)).winners[0].device.name == "Générique"


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "empty"),
        ("m,n,k\n1,2,3", "not a JSON export"),
        ("[{}]", "not a JSON export"),
        (CLEAN[:-40], "line 11, column"),
        (CLEAN.replace('"version": 3', '"version": 4'), "version 4 is newer"),
        (CLEAN.replace('"winners"', '"winner"'), "'winner' is not part"),
        (CLEAN.replace('"n": 256,', '"n": 256, "m": 5,'), "key 'm' twice"),
        (CLEAN.replace('"m_high": 4', '"m_high": 8'), "m_high must be within 4 and 4"),
        (CLEAN.replace('"batch": 1,', ""), "winner 1: batch is missing"),
        (CLEAN.replace('"trials": [', '"trials": [7,'), "trial 1: it must be an object"),
        (CLEAN.replace("256", "9" * 5000), "too many digits"),
        ('{"a":' + "[" * 200_000, "nested too deeply"),
        ("{" + "[]," * 5_000_000, "limit of 500,000 entries"),
        ('{"kernel":' * 500_001, "limit of 500,000 entries"),
        ("SQLite format 3\0", "it is a database"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_file_names_its_cause(text, cause):
    assert cause in refusal(text.encode())


def test_files_that_are_not_read(tmp_path):
    huge = tmp_path / "huge.json"
    huge.touch()
    os.truncate(huge, exchange.MOST_BYTES + 1)
    for path, cause in ((huge, "512 MiB"), (tmp_path, "directory"), (tmp_path / "x", "No such")):
        with pytest.raises(AutotuneError, match=f"cannot import {path}: .*{cause}"):
            read_export(path)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


@pytest.mark.filterwarnings("ignore:mlx-autotune. passed over")
@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(["winners", "trials"]), st.sampled_from(KEYS), VALUES)
def test_any_value_is_refused_or_can_be_stored_and_exported(kind, name, value):
    contents = None
    with suppress(AutotuneError):
        contents = loads(edited(kind, {name: value}))
    if contents:
        assert rows.entry_row(contents.winners[-1]) and rows.trial_row(contents.trials[-1])
        again = loads(dumps(contents.winners, contents.trials).encode())
        assert {*again.winners, *again.trials} == {*contents.winners, *contents.trials}
