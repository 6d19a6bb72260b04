import getpass
import json
import platform

import pytest

from asyncrl.results.doctor.report import CheckResult, anonymize_text, print_report


@pytest.fixture(autouse=True)
def _set_identity(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "node7.example.org")


def test_anonymize_replaces_only_whole_names():
    text = "/home/ada/x.py /scratch/ada cache_ada ada@node7 node7.example.org adam node70"
    expected = "~/x.py /scratch/<user> cache_<user> <user>@<host> <host> adam node70"
    assert anonymize_text(text) == expected


def test_anonymize_masks_secret_variables_and_url_credentials(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123abcd")
    monkeypatch.setenv("PWD", "/project")
    text = "0123abcd is refused by http://me:abc@proxy in /project"
    assert anonymize_text(text) == "*** is refused by http://***@proxy in /project"


def test_anonymize_keeps_paths_if_home_is_root(monkeypatch):
    monkeypatch.setenv("HOME", "/")
    assert anonymize_text("/ /usr/lib") == "/ /usr/lib"


def test_text_report_is_narrow_and_ends_with_each_distinct_output(capsys):
    output = "first line\n" + "line\n" * 50 + f"/home/ada/{'x' * 300}\x1b[2J\nlast line"
    results = [CheckResult(name, "failed", "word " * 60, output=output) for name in "ab"]
    assert not print_report([*results, CheckResult("c", "passed", "ok")], as_json=False)
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 100
    assert not any(part in text for part in ("ada", "\x1b", "first line"))
    assert text.count("last line") == 1
    assert text.index(" ok") < text.index("--- Output of a and 1 more")
    assert text.endswith("\n1 passed, 2 failed, 0 skipped\n")


def test_lines_and_failures_are_printed_before_an_interrupt(capsys):
    def iterate_results():
        yield CheckResult("a", "failed", "the cause", output="the output")
        assert "the cause" in capsys.readouterr().out
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        print_report(iterate_results(), as_json=False)
    assert capsys.readouterr().out.endswith("the output\n")


def test_json_report_is_anonymous_and_a_skip_is_no_failure(capsys):
    assert print_report([CheckResult("a", "skipped", "/home/ada/x")], as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert (report["skipped"], report["checks"][0]["detail"]) == (1, "~/x")
