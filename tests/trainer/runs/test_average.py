"""The average command."""

import re
import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import ema
from tests.cli import finish, start, wait_for
from tests.ema.posthoc.test_auto import walk
from tests.helpers import assert_same
from trainer.store import checkpoints

# The one weight is the file's last four bytes. Importing a library would take most of the time.
SCORE = """
import struct, sys
(weight,) = struct.unpack("<f", open(sys.argv[1], "rb").read()[-4:])
print("loading 3 things")
print(sys.argv[2].format(abs(weight - float(sys.argv[3]))))
"""


@pytest.fixture
def line(cli):
    """Checkpoints whose one weight is their step."""
    Path("run").mkdir()
    for step in range(0, 401, 25):
        ema.files.save_tensors(Path(f"run/step-{step}.safetensors"), weight(step), {})
    Path("score.py").write_text(SCORE)


def weight(value):
    return {"weight": torch.tensor([float(value)])}


def score(text, best):
    return "--score " + shlex.quote(f"{sys.executable} -S score.py {{}} '{text}' {best}")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("run", 200),
        ("run --last 3", 375),
        ("run --until 310 --last 3", 275),
        ("'run/*' --decay 0.98", 400 - 49 * (1 - 0.98**400)),
        ("run --half-life 30", 400 - 1 / (2 ** (1 / 30) - 1)),
        ("run --sigma-rel 0.05", 400 * 17.97 / 18.97 + 0.5),
        ("run --anneal cosine --last 3", 375),
        ("run/step-400.safetensors run/step-0.safetensors --coefficients 0.3 0.7", 120),
        ("run/step-400.safetensors run/step-0.safetensors --steps 1,2 --decay 0.75", 300),
    ],
)
def test_each_way_to_average(cli, line, options, expected):
    output = cli(f"average {options} -o out.safetensors")
    torch.testing.assert_close(load_file("out.safetensors"), weight(expected), rtol=0, atol=0.02)
    assert "coefficient" in output and ("run/step-400." in output) != ("--until" in options)
    assert ("Predicted error: " in output) == bool(re.search("--(decay|half|sigma)", options))
    assert "The model has not been run" in output


def test_it_warns_of_an_average_that_is_too_short(cli, line):
    assert "a longer average would come closer" in cli("average run --decay 0.8 -o short.pt")
    assert "60% of it lies before the first" in cli("average run --last 3 --decay 0.99 -o late.pt")
    assert "too far apart" not in cli("average run --decay 0.995 -o long.pt")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("run -o score.py", "exists"),
        ("nothing -o out", "nothing does not exist"),
        ("run/step-0.safetensors -o out", "the only checkpoint"),
        ("run --last 99 -o out", "set --last to a whole number from 1 to 17"),
        ("run --until -1 -o out", "the first checkpoint is of step 0; raise --until"),
        ("run --decay 99.9 -o out", "decay is 99.9"),
        ("run --decay 0.9 0.99 -o out", "give one value, or add --score"),
        ("run --decay 0.9 --anneal sqrt -o out", "each set the coefficients"),
        ("run --steps 1 2 -o out", "2 steps for 17 checkpoints"),
        ("run --score true -o out", "put {} where"),
        ("run --score 'cat {} | wc' -o out", "not run by a shell"),
        ("run --score 'false {}' -o out", "ended with 1"),
        ("run --score 'no-such-program {}' -o out", "no-such-program"),
        (f"run {score('{0} and 5', 0)} -o out", "make it print one number"),
        (f"run {score('wobble {0}', 0)} -o out", "with --direction"),
        (f"run {score('loss nan', 0)} -o new/out", "nan for every candidate"),
        (f"run {score('loss 0.5', 0)} -o out", "0.5 for every candidate"),
        ("run --greedy -o out", "add --score"),
        ("run --greedy --decay 0.9 -o out", "each set the coefficients"),
        ("run --metric loss -o out", "--metric is for --score"),
        ("run --weights ema -o out", "has no weights called ema; set --weights to one of raw"),
    ],
)
def test_refusals_leave_nothing(cli, line, options, message):
    assert message in cli.fails(f"average {options}")
    assert sorted(path.name for path in Path().iterdir()) == ["run", "score.py"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (score("{0}", 400) + " --direction min", 400),
        (score("val loss: {0}", 200), 200),
        (score('{{"loss": {0}, "n": 5}}', 50) + " --metric loss", 50),
        (score("Test Acc={0}", 400), 0),
        (score("wobble {0}", 0) + " --direction min --last 5", 300),
        (score("loss {0}", 360) + " --anneal linear", 362.5),
        (score("loss {0}", 360) + " --decay 0.9 0.98 0.99", 351),
    ],
)
def test_the_best_score_is_kept(cli, line, options, expected):
    name = "a $(b); c.safetensors"  # which no shell may see
    output = cli(f"average run {options} -o '{name}'")
    torch.testing.assert_close(load_file(name), weight(expected), rtol=0, atol=0.1)
    assert "the last checkpoint" in output and output.count("<- selected") == 1


def test_the_folder_of_a_users_loop_is_searched_as_in_python(cli, line):
    model, auto = walk(Path("snapshots"), range(1, 101))
    result = auto.select(lambda model: abs(model.weight.item() - 30))
    output = cli(f"average snapshots {score('loss {0}', 30)} -o out.safetensors")
    assert f"Wrote {result.name} to" in output and "20/30" in output
    assert_same(load_file("out.safetensors"), model.state_dict())


def test_adapters_without_a_mean_are_refused_before_any_score(cli):
    Path("run").mkdir()
    for step in (1, 2, 3):
        factors = {"q.lora_A.weight": torch.randn(2, 9), "q.lora_B.weight": torch.randn(7, 2)}
        torch.save(factors, f"run/step-{step}.pt")
    for options in ("", "--greedy"):
        said = cli.fails(f"average run {options} --score 'mkdir scored {{}}.x' -o out.pt")
        assert re.search(r"as run/adapter_config\.json, .* with --last", said)
    assert not Path("scored").exists()


def test_the_winner_is_written_once(cli, line):
    Path("score.py").write_text(
        SCORE + "print(__import__('os').stat(sys.argv[1]).st_ino, file=open('seen', 'a'))"
    )
    output = cli(f"average run {score('loss {0}', 350)} -o out.safetensors")
    assert str(Path("out.safetensors").stat().st_ino) in Path("seen").read_text().split()
    assert re.search(r"the last checkpoint +50", output)  # no candidate has an error to predict


def test_a_folder_of_snapshots(cli):
    cli.train("run", "+ema=posthoc ema.snapshot_every=3 checkpoint.keep=1")
    assert "give run/snapshots" in cli.fails("average run -o out.safetensors")
    assert "Predicted error" in cli("average run/snapshots --decay 0.9 -o out.safetensors")
    assert_same(load_file("out.safetensors"), ema.posthoc.reconstruct("run/snapshots", 0.9).weights)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_stopped_command_leaves_nothing(cli, line, number):
    Path("score.py").write_text("import time; open('scoring', 'w'); time.sleep(99)")
    process = start(f"average run {score('', 0)} -o results/out")
    wait_for(Path("scoring").exists, process)
    scoring = psutil.Process(process.pid).children()
    process.send_signal(number)
    if number == signal.SIGKILL:  # which only the next command can clear up after
        scoring[0].kill()
        finish(process, code=-number)
        cli("average run -o results/out")
        assert list(Path("results").iterdir()) == [Path("results/out")]
    else:
        finish(process, code=128 + number)
        assert not Path("results").exists()


def test_one_of_our_runs(cli):
    run = cli.train("run", "+ema=warmup checkpoint.keep=3")
    folders = sorted(run.path.glob("checkpoints/step-*"))
    states = [checkpoints.load_shared(folder, {})["model"] for folder in folders]
    cli("average run -o mean.safetensors")
    for name, tensor in load_file("mean.safetensors").items():
        each = torch.stack([state[name] for state in states])
        torch.testing.assert_close(tensor, each.mean(0) if each.is_floating_point() else each[-1])
    assert cli.json("evaluate run --weights mean.safetensors")["val"]["loss"] < 2.3
    # The library reads the run too, as any folder of distributed checkpoints.
    assert_same(ema.average_checkpoints("run").weights, load_file("mean.safetensors"))
    cli("average 'run/checkpoints/step-*' -o glob.safetensors")
    assert_same(load_file("glob.safetensors"), load_file("mean.safetensors"))

    data = next(folders[0].glob("*.distcp"))
    data.write_bytes(data.read_bytes()[:-5000] + bytes(5000))
    assert f"{folders[0].name}" in cli.fails("average run -o other.safetensors")


def test_one_of_our_runs_as_its_librarys_folder(cli, tiny_lm):
    language = f"task=language model.name={tiny_lm} task.root={tiny_lm}/text.txt task.eval_blocks=2"
    cli.train("run", f"{language} model=lora train.steps=2 checkpoint.every=1")
    assert "frozen base" in cli("average run -o mean.safetensors")
    cli("average run -o adapter")
    flat = load_file("mean.safetensors")
    for name, tensor in load_file("adapter/adapter_model.safetensors").items():
        assert tensor.equal(flat[name.replace(".weight", ".default.weight")])
