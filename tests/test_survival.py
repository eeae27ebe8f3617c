"""Runs that meet crashes, hangs, kills, dead cards and a full disk."""

import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import tileproof as tp
from history import add_run, result
from tileproof.report.merge import merged
from tileproof.report.recall import Recalled
from tileproof.session import Session
from tileproof.settings import CaseOptions, Settings

# The length of a case's input decides its fate.
TROUBLED = """
    import ctypes, os, time
    import tileproof as tp

    def fate(x):
        if len(x) % 20 == 3:
            print("about to read address 0")
            ctypes.string_at(0)
        if len(x) % 20 == 9 and {hangs}:
            ctypes.PyDLL(None).sleep(999)  # holds the GIL, as a stuck driver may
        if len(x) % 20 == 14:
            raise RuntimeError("planted")
        time.sleep({pause})
        return x + (len(x) % 20 == 17 and not {hangs})

    samples = lambda kind: [tp.sample((size,)) for size in range(1, {count} + 1)]
    same = tp.Spec(name="same", operands=[tp.Operand("x")], dtypes=[tp.FP32], reference=lambda x: x, torch=fate,
                   budget=tp.budgets.Exact(), samples=samples)
"""


def fates(count, hangs):
    special = {3: "crashed", 14: "error"} | ({9: "timeout"} if hangs else {17: "failed"})
    return sorted((f"same-fp32-{size}", special.get(size % 20, "passed")) for size in range(1, count + 1))


def verdicts(table):
    return sorted(zip(table.case_id, table.status, strict=True))


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def journal_lines(project):
    return sum(path.read_bytes().count(b"\n") for path in project.root.glob("reports/*/unfinished.jsonl"))


def socket_server(stack, folder):
    """execnet's own server, in a folder of its own, as on another host."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", f"127.0.0.1:{port}"]
    server = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE))
    stack.callback(server.kill)
    server.stdout.readline()
    return f"socket=127.0.0.1:{port}//chdir={folder}"


@pytest.mark.parametrize("count", [20, pytest.param(1000, marks=pytest.mark.conformance)])
@pytest.mark.parametrize("way", ["command", "pytest", "sockets"])
def test_every_case_gets_one_row_with_the_right_status(project, way, count):
    project.write("ops/same.py", TROUBLED.format(count=count, hangs=True, pause=0))
    options = ("--tp-backend", "torch", "--tp-timeout", "4")
    with ExitStack() as stack:
        if way == "command":
            project.run("run", "ops", "--backend", "torch", "--timeout", "4", code=1)
        elif way == "pytest":
            project.pytest("ops", *options, code=1)
        else:
            hosts = [project.write(f"host{n}/ops/same.py", (project.root / "ops/same.py").read_text()) for n in (1, 2)]
            gateways = [f"--tx={socket_server(stack, path.parent.parent)}" for path in hosts]
            project.pytest("--dist=load", *gateways, *options, code=1)
            assert not list(project.root.glob("host*/reports"))
    results = project.results()
    assert verdicts(results) == fates(count, hangs=True)
    detail = results.set_index("case_id").detail
    assert "SIGSEGV" in detail["same-fp32-3"] and "about to read address 0" in detail["same-fp32-3"]
    assert 'same.py", line' in detail["same-fp32-9"]


def test_running_out_of_memory_costs_one_case(project):
    project.write(
        "hungry.py",
        """
        import os, signal, torch
        def exp(x):
            if len(x) == 2:
                torch.empty(1 << 50)
            if len(x) == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            if len(x) == 4:
                os.abort()
            return x.exp()
        """,
    )
    shapes = [f"--shape={size}" for size in (2, 3, 4, 5)]
    project.run("run", "exp", "--kernel", "hungry.py:exp", "--dtype", "fp32", *shapes, "-k", "not 32-*-", code=1)
    results = project.results()
    assert list(results.status) == ["crashed"] * 3 + ["passed"] and results.reason[:2].str.contains("memory").all()


def test_a_forked_child_does_not_hide_a_crash(project):
    project.write(
        "forks.py",
        """
        import os, time
        import tileproof as tp
        def body(x):
            if os.fork():
                os.abort()
            time.sleep(999)
        forks = tp.elementwise("forks", dtypes=[tp.FP32], body=body, reference=lambda x: x)
        """,
    )
    project.run("run", "forks.py", "--shape", "3", "--timeout", "20", code=1)
    assert list(project.results().status) == ["crashed"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_run(project, stop):
    project.write(
        "stuck.py",
        """
        import ctypes, os, pathlib, subprocess
        def exp(x):
            child = subprocess.Popen(["sleep", "999"])
            pathlib.Path("pids").write_text(f"{os.getpid()} {os.getppid()} {child.pid} ")
            ctypes.PyDLL(None).sleep(999)
        """,
    )
    process = project.start("run", "exp", "--kernel", "stuck.py:exp", "--jobs", "1", TMPDIR=str(project.root))
    pids = wait_for(lambda: (project.root / "pids").exists() and (project.root / "pids").read_text().split())
    process.send_signal(stop)
    process.communicate(timeout=60)

    def is_running(pid):
        return subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout[:1] not in (b"", b"Z")

    wait_for(lambda: not any(map(is_running, pids)) and not list(project.root.glob("tileproof-*")), 10)
    (page,) = project.root.glob("reports/*/report.html")
    assert "UNFINISHED" in page.read_text() and not list(project.root.glob("reports/*/results.*"))


@pytest.mark.parametrize(
    ("way", "kills"),
    [
        ("command", 2),
        ("pytest", 1),
        *(pytest.param(way, 20, marks=pytest.mark.conformance) for way in ("command", "pytest")),
    ],
)
def test_a_killed_run_resumes_to_the_same_verdicts(project, way, kills):
    count, chance = 30 * kills + 30, random.Random(0)
    project.write("ops/same.py", TROUBLED.format(count=count, hangs=False, pause=0.02))
    program, words = (sys.executable, "-m", "pytest"), ("ops", "--tp-backend", "torch", "--tp-resume")
    options = {"program": program} if way == "pytest" else {}
    words = words if way == "pytest" else ("run", "ops", "--backend", "torch", "--resume")
    for kill in range(kills):
        process, target = project.start(*words, **options), journal_lines(project) + chance.randint(2, 15)
        if kill % 4 == 3:  # while it starts
            time.sleep(chance.uniform(0, 1.5))
        else:
            wait_for(lambda target=target: journal_lines(project) >= target)
            time.sleep(chance.uniform(0, 0.02))
        process.kill()
        process.communicate()
    assert not tp.load_results(project.root / "reports").finished.any()
    assert "UNFINISHED" in project.run("report", "--gate", code=1)
    (journal,) = project.root.glob("reports/*/unfinished.jsonl")
    with journal.open("ab") as file:
        file.write(b'{"case_id": "torn')
    project.run(*words, code=1, **options)
    history = tp.load_results(project.root / "reports")
    assert verdicts(history) == fates(count, hangs=False) and history.finished.all()


def test_a_full_disk_loses_nothing_and_then_only_failures_rerun(project):
    spec = project.write("ops/same.py", TROUBLED.format(count=60, hangs=False, pause=0))
    limited = ("bash", "-c", 'ulimit -f 32; exec "$0" "$@"', Path(sys.executable).with_name("tileproof"))
    printed = project.run("run", "ops", "--backend", "torch", program=limited, code=2)
    assert "unfinished.jsonl can't be written" in printed and "--resume" in printed
    text = spec.read_text()
    spec.write_text(text + "\n")
    assert "files have changed" in project.run("run", "--resume", code=2)
    spec.write_text(text)
    assert "resuming" in project.run("run", "--resume", code=1)
    assert verdicts(project.results()) == fates(60, hangs=False)
    assert "nothing to resume" in project.run("run", "--resume", code=2)
    project.run("run", "--last-failed", code=1)
    assert verdicts(project.results()) == [pair for pair in fates(60, hangs=False) if pair[1] != "passed"]
    assert "51 passed" in project.run("report", "--gate", code=1)


def test_no_resuming_once_the_kernels_module_has_changed(project, monkeypatch):
    module = project.write("resumed_kernel.py", "def exp(x):\n    return x.exp()\n")
    monkeypatch.syspath_prepend(project.root)

    def opened(resumed):
        settings = Settings(CaseOptions(shape=("3",), kernel="resumed_kernel:exp"), ("exp",), jobs=1)
        with Session(Recalled(settings, resumed), None) as session:
            session.select()
            return session.open()

    run = opened(None)
    assert opened(run) is run
    module.write_text("def exp(x):\n    return x.expm1() + 1\n")
    with pytest.raises(tp.BadInput, match="files have changed"):
        opened(run)


@pytest.mark.parametrize("changed", ["helper.py", "factor.txt"])
def test_no_resuming_once_a_file_that_the_kernel_loads_has_changed(project, changed):
    project.write("helper.py", "ONE = 1")
    project.write("factor.txt", "1")
    project.write(
        "lazy.py",
        """
        import time
        def exp(x):
            import helper
            time.sleep(999 * (len(x) == 2))
            return x.exp() * helper.ONE * float(open("factor.txt").read())
        """,
    )
    process = project.start("run", "exp", "--kernel=lazy.py:exp", "--shape=1", "--shape=2", "--jobs=1")
    wait_for(lambda: journal_lines(project) > 1)
    process.kill()
    process.communicate()
    project.write(changed, (project.root / changed).read_text().replace("1", "2"))
    assert f"among them {changed}" in project.run("run", "--resume", code=2)


def on_cards(project, *words, fault="", cards="0,1,2", **options):
    variables = {"CARD_FAULT": fault, "ASCEND_RT_VISIBLE_DEVICES": cards}
    return project.run("run", *words, "--backend", "torch", double="card", **variables, **options)


def test_every_visible_card_is_used_and_a_dead_one_is_dropped(project):
    project.write("ops/same.py", TROUBLED.format(count=60, hangs=False, pause=0.03))
    printed = on_cards(project, "ops", "--device", "npu", fault="dead0", code=1)
    results = project.results()
    assert verdicts(results) == fates(60, hangs=False) and set(results.device) == {"npu:1", "npu:2"}
    (page,) = project.root.glob("reports/*/report.html")
    assert all("npu:0 was dropped" in text and "507033" in text for text in (printed, page.read_text()))


def test_a_hang_on_a_card_is_blamed_on_its_own_case(project):
    project.write("ops/same.py", TROUBLED.format(count=12, hangs=True, pause=0))
    on_cards(project, "ops", "--device", "1-1", "--timeout", "4", code=1)
    assert verdicts(project.results()) == fates(12, hangs=True) and set(project.results().device) == {"npu:1"}


def test_large_cases_never_run_together(project):
    project.write(
        "slow.py",
        """
        import time
        import tileproof as tp
        @tp.adapter(strided=False)
        def exp(x):
            start = time.time()
            time.sleep(0.2)
            with open("times", "a") as file:
                print(start, time.time(), file=file)
            return x.exp()
        """,
    )
    code = "from tileproof import cli; from tileproof.run import runner; runner.host_memory = lambda: 9; cli.main()"
    project.run(
        "run", "exp", "--kernel", "slow.py:exp", "--shape", "9", "--jobs", "3", program=[sys.executable, "-c", code]
    )
    times = pd.read_csv(project.root / "times", sep=" ", names=["start", "end"]).sort_values("start")
    assert len(times) == 3 and (times.start.values[1:] >= times.end.values[:-1]).all()


def test_shards_merge_and_a_missing_one_is_noticed(project):
    for shard in (1, 2):
        project.run("run", "exp", "--shard", f"{shard}/2", "--report", f"parts/{shard}", "--also", "torch")
    assert "shard 2/2 is missing" in project.run("report", "merge", "parts/1", code=1)
    assert "only shard 1/2" in project.run("report", "--gate", "--report", "parts/1", code=2)
    project.run("report", "merge", "parts")
    whole = project.results()
    parts = pd.concat([tp.load_results(project.root / "parts" / shard) for shard in "12"], ignore_index=True)
    columns = ["case_id", "status", "budget_used", "passes_torch", "recipe"]
    assert len(whole) == 18 and whole[columns].equals(parts[columns])


def test_a_rerun_of_failures_does_not_stand_for_its_shard(tmp_path):
    add_shard = partial(add_run, tmp_path, cases_in_all_shards=3)
    add_shard(0.03, [result("a"), result("b", "failed")], shard="1/2")
    add_shard(0.02, [result("c")], shard="2/2")
    add_shard(0.01, [result("b")], shard="1/2", last_failed=True)
    run, results = merged([tmp_path])
    assert not run.unfinished
    assert [(each.case_id, each.status) for each in results] == [("a", "passed"), ("b", "failed"), ("c", "passed")]


def test_an_empty_shard_is_no_failure_under_pytest(project):
    project.write("Exp.csv", 'input_shape,input_dtype\n"[4, 8]",fp16\n')
    assert "1 deselected" in project.pytest("Exp.csv", "--tp-shard", "1/1000")


def test_the_nightly_suite(project):
    words = ("run", "exp", "--suite", "nightly", "--dtype", "fp16", "--cases", "3", "-k", "random or 8x152064")
    seed = project.run(*words).split("--random-seed ")[1].split()[0]
    first = project.results()
    assert list(first.source) == ["large"] + ["random"] * 3
    assert "No change" in project.run(*words) and set(project.results().case_id[1:]).isdisjoint(first.case_id)
    project.run(*words, "--random-seed", seed, "--time-limit", "0.001", code=2)
    assert list(project.results().case_id) == list(first.case_id) and set(project.results().status) == {"skipped"}


def test_known_failures(project):
    project.write("ops/same.py", TROUBLED.format(count=17, hangs=False, pause=0))
    entry = '[[failure]]\ncase = "same-*-{}"\nreason = "ticket 7"\n{}\n'.format
    entries = [
        entry(3, 'soc = "910b"'),
        entry(14, 'backend = "sim"'),
        entry(17, ""),
        entry(1, ""),
        entry(2, "flaky = true"),
    ]
    project.write("known.toml", "\ufeff" + "".join(entries))
    project.run("run", "ops", "--backend", "torch", "--known-failures", "known.toml", code=1)
    status = project.results().status
    assert list(status[[0, 1, 2, 13, 16]]) == ["failed", "passed", "xfailed", "error", "xfailed"]
    project.write("known.toml", '[[failure]]\ncase = "*"')
    assert "known.toml, failure 1: needs a reason" in project.run("run", "--known-failures", "known.toml", code=2)


def test_kernel_time_and_modelled_cycles(project, pypto_cpu):
    for backend in ("torch", "pypto-cpu"):
        project.run("run", "exp", "--shape", "8x64", "--dtype", "fp32", "--measure", "--backend", backend)
    timed, modelled = tp.load_results(project.root / "reports").itertuples()
    assert 0 < timed.kernel_seconds < timed.seconds and pd.isna(timed.modelled_cycles)
    assert modelled.modelled_cycles > 0 and pd.isna(modelled.kernel_seconds)
