"""Small files that ask for a great placement, read in a process with a cap on its processor time and its memory."""

import json
import sys

import pytest

from tests.processes.jobs import run_fresh

LAUGHS = "".join(f"- &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(9))
FILES = {
    "aliases.yaml": (f"rules:\n- &a0 [x]\n{LAUGHS}", "more than 5,000 values"),
    "long.yaml": ("rules: [" + "a," * 400_000 + "]", "more than 5,000 values"),
    "deep.yaml": ("rules: " + "[" * 100_000, "nested too deeply"),
    "alias.yaml": ("rules: *" + "a" * 200_000, "not valid YAML"),
    "dotted.toml": ("a." * 100_000 + "b = 1", "nested too deeply"),
    "quoted.toml": ("[" + '"a=#" . ' * 20_000 + "b]", "nested too deeply"),
    "inline.toml": ("mesh = {data = 1, " + "a." * 100_000 + "b = 1}", "nested too deeply"),
    "twice.toml": (f"[{'a' * 200_000}]\n" * 2, "not valid TOML"),
    "groups.json": (json.dumps({"rules": [["(" * 900 + ")" * 900, []]]}), "nests more than 50 brackets"),
    "pattern.json": (json.dumps({"rules": [["(" * 196_000 + ")" * 196_000, []]]}), "at most 2,000 are allowed"),
    "twice.json": ('{"a": 1, "a": 2}'.replace("a", "a" * 200_000), "given twice"),
    "option.json": (json.dumps({"averaging": {"name": "momentum", "momentum": ["x" * 1000] * 900}}), "momentum"),
    "spelling.json": (json.dumps({"chunks": 1, "chunks" + "_" * 1900: 2}), "given twice"),
    "digits.json": (json.dumps({"mesh": {"data": 10**2000, "model": 3}, "num_workers": 8}), "mesh"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_each_is_refused_briefly_and_within_a_second_of_work(tmp_path):
    for name, (text, _) in FILES.items():
        (tmp_path / name).write_text(text)
    printed = run_fresh(f"""
        import json, pathlib, resource, signal
        import yaml, jaxdist as jd
        in_use = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**27,) * 2)
        errors = dict()
        for path in pathlib.Path({str(tmp_path)!r}).iterdir():
            signal.setitimer(signal.ITIMER_VIRTUAL, 1)  # Its signal ends the process.
            try:
                jd.DistributedTrainingConfig.from_file(path)
            except ValueError as error:
                errors[path.name] = str(error).removeprefix(str(path))
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        print(json.dumps(errors))
    """)
    errors = json.loads(" ".join(printed))
    assert {
        name: errors.get(name, "")[:99] for name, (_, rule) in FILES.items() if rule not in errors.get(name, "")
    } == {}
    assert {name: len(error) for name, error in errors.items() if len(error) > 600} == {}
