import json
from pathlib import Path
from types import SimpleNamespace

from asyncrl.loggers.writer import forward_metrics
from asyncrl.utils.masking import SecretMasker


def forward_lines(lines, masker=None):
    """Return the arguments of each call of a writer's `log`."""
    calls, metrics_file = [], Path("run/metrics.jsonl")
    metrics_file.parent.mkdir(exist_ok=True)
    metrics_file.write_text("".join(f"{line}\n" for line in lines))
    Path("run/offset").write_text("corrupt")
    writer = SimpleNamespace(
        offset_file_name="offset", is_new=False, log=lambda *args: calls.append(args), close=len
    )
    stop_flag, masker = SimpleNamespace(value=True), masker or SecretMasker()
    forward_metrics(lambda: writer, metrics_file, 0, Path("none"), stop_flag, masker)
    return calls


def test_malformed_records_and_values_are_skipped():
    lines = ['{"seconds": 1}', "[1]", "3", "null", '"steps"', '{"steps": "a"}', '{"steps": NaN}']
    lines += ['{"steps": 1e30}', '{"steps', "[" * 100_000]
    lines.append(json.dumps({"steps": 2.0, "a": [], "b": 10**400, "c": 1, "eval/video": [5]}))
    assert forward_lines(lines) == [(2, {"steps": 2, "c": 1}, {})]


def test_only_videos_in_run_directory_are_forwarded():
    Path("run").mkdir()
    names = ["a.gif", "../outside.gif", "config.toml"]
    for name in names:
        Path("run", name).touch()
    calls = forward_lines(json.dumps({"steps": 1, "eval/video": name}) for name in names)
    assert [videos for *_, videos in calls] == [{"eval/video": Path("run/a.gif")}, {}, {}]


def test_secret_in_metric_name_is_masked():
    calls = forward_lines(['{"steps": 1, "info/abc123": 2}'], SecretMasker({"token": "abc123"}))
    assert calls == [(1, {"steps": 1, "info/***": 2}, {})]
