import gc

import pytest

from asyncspec.models.files import ModelFiles
from asyncspec.types.config import EngineConfig
from loadtest import host_time
from tests.loadtest.tables import rows_of


def test_every_load_is_reported_and_one_over_the_limit_fails_the_run(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(host_time, "_LIMIT", 0)
    with pytest.raises(SystemExit) as ending:
        host_time.main([tiny_model, "--sequences", "2", "--contexts", "20", "--rounds", "1"])
    assert ending.value.code
    rows = rows_of(capsys.readouterr().out)
    assert [row[2] for row in rows] == ["off", "on", "off", "on", "fixed, one guess"]
    assert all(float(row[3]) > 0 for row in rows)


def test_steps_of_many_sequences_set_off_no_collection_of_old_objects(tiny_model, monkeypatch):
    counts = []
    monkeypatch.setattr(host_time.timeit, "timeit", lambda *_, **__: counts.append(gc.get_stats()[1]) or 1.0)
    config = EngineConfig(model="", max_num_seqs=256, speculation="off")
    host_time.measure(ModelFiles(tiny_model).tokenizer, config, 20, {}, rounds=3)
    assert counts[-1]["collections"] - counts[0]["collections"] <= 1  # with Python's own threshold, about twenty
