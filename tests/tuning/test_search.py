"""The search on a made-up job, whose trials take no real time."""

import json
import math
import threading
import types
from pathlib import Path

import numpy as np
import pytest

import jcomposer
from jcomposer import JComposerError
from jcomposer.checkpoint import Best
from jcomposer.compare.processes import Launch, Outcome
from jcomposer.config.resolve import resolve
from jcomposer.optim import AdamW, Muon
from jcomposer.tuning import search, starting, trials
from jcomposer.tuning.scores import Scores
from jcomposer.tuning.watching import Survey

KEY = "metrics/eval/accuracy"
JOB = """\
model: mlp
train_dataset: {synthetic: {shape: [4], num_samples: 50000}}
val_dataset: {synthetic: {shape: [4], num_samples: 77}}
batch_size: 64
max_duration: 4000ba
optimizer: {adamw: {lr: 0.001}}
run_name: mine
"""
SURVEY = Survey(4000, False, True, False, False, {"label_smoothing": {"smoothing": [0.1, 0.2]}})


class World:
    """The job takes 5 s to start and 95 s to train. Its error falls with the data seen, times the recipe's `worth`."""

    def __init__(self):
        self.now, self.launches, self.gpus, self.best = 0.0, [], set(), set()

    def worth(self, config):
        return 4 if isinstance(config.optimizer, Muon) else 1

    def run(self, launch, gpus=(), is_overdue=bool):
        config = resolve(launch.config)
        self.launches.append(config)
        self.best.add(launch.best)
        self.gpus.add(tuple(gpus))
        length = config.scale_schedule_ratio * config.batch_size / 64
        self.now += (seconds := 5 + 95 * length)
        launch.folder.mkdir(parents=True)
        (launch.folder / "notes.json").write_text(json.dumps({"survey": vars(SURVEY)}))
        worth, noise = self.worth(config), np.random.default_rng([config.seed, len(self.launches)]).normal(0, 0.001)
        metrics = {KEY: 1 - 0.2 * (worth * length) ** -0.3 + noise} if worth else {}
        outcome = Outcome(seconds, 3, metrics, "1 x cpu", "", seconds, seconds - 5, "" if worth else "diverged")
        outcome.write(launch.folder)
        return outcome


@pytest.fixture
def world(monkeypatch):
    world = World()
    clock = types.SimpleNamespace(time=lambda: world.now, sleep=lambda _: threading.Event().wait(0.01))
    for module in (search, starting, trials):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(Launch, "run", lambda *args: world.run(*args))
    Path("job.yaml").write_text(JOB)
    return world


def tune(**options):
    return jcomposer.tune("job.yaml", **{"budget": 1000, "out": "search"} | options)


def is_confirmation(config):
    return not config.train_dataset.reserve.share


def test_it_finds_the_better_optimizer_and_about_the_length_that_it_needs(world):
    tuned = tune()
    written = resolve(jcomposer.load("search/tuned.yaml"))
    assert isinstance(written.optimizer, Muon) and written.run_name is None
    assert 0.24 < written.scale_schedule_ratio * written.batch_size / 64 < 0.33  # a quarter would do
    assert written.written == resolve(tuned.config).written
    assert tuned.is_confirmed and 2.7 < tuned.speedup < 3.6
    assert tuned.spent == world.now <= 1000
    assert tuned.pays_after == math.ceil(world.now / (100 - tuned.seconds["tuned"]))
    assert f"{tuned.speedup:.2f} times as fast" in Path("search/report.html").read_text()


@pytest.mark.parametrize("steep", [0.1, 0.6])
def test_of_two_recipes_at_one_length_the_one_with_the_better_score_ranks_first(steep):
    def trial(stage, recipe, length, loss):
        made = trials.Trial(0, stage, recipe, length, 0, Path())
        vars(made)["outcome"] = Outcome(0, 0, {"loss": loss}, "", process=5 + 50 * length, steps=50 * length)
        return made

    tried = [trial("baseline", {}, 1, 2), trial("search", {}, 0.35, 2.35)]
    tried += [trial("search", {"rate": 2}, 0.2, 2 + steep / 2), trial("search", {"rate": 2}, 0.4, 2 - steep / 2)]
    tried += [trial("search", {"rate": rate}, 0.2, 2 + steep * share) for rate, share in [(4, 0.45), (8, 0.55)]]
    ranked = Scores(tried, Best("loss", mode="min"), 1000).estimates
    assert [each.recipe.get("rate") for each in ranked] == [4, 2, 8, None]


def test_the_confirmation_has_time_for_the_longer_epochs_of_all_the_data(world):
    def run(launch, *args, run=world.run):
        if not is_confirmation(resolve(launch.config)):  # a fifth of the rows is set aside
            return run(launch, *args)
        world.now += 95 / 4 * launch.config.scale_schedule_ratio * launch.config.batch_size / 64
        return run(launch, *args)

    world.run = run
    assert "over 3 fresh seeds" in tune(budget=1200, max_duration="50ep", **{"train_dataset.num_samples": 4000}).summary
    assert world.now <= 1200


def test_only_the_confirmation_reads_the_test_set_and_it_has_fresh_seeds_and_all_the_data(world):
    tune()
    chosen, confirmed = world.launches[:-6], world.launches[-6:]
    assert {each.val_dataset[0].dataset.num_samples for each in chosen} == {50000}
    assert {each.val_dataset[0].dataset.num_samples for each in confirmed} == {77}
    assert all(map(is_confirmation, confirmed)) and not any(map(is_confirmation, chosen))
    assert len({each.seed for each in confirmed} - {each.seed for each in chosen}) == 3


def test_all_trials_of_a_job_that_keeps_its_best_checkpoint_are_scored_by_that(world):
    tune(keep_best="accuracy", eval_interval="100ba")
    assert world.best == {Best("accuracy")} and {str(each.eval_interval[0]) for each in world.launches} == {"100ba"}


def test_a_job_that_nothing_speeds_up_stays_as_it_is(world):
    world.worth = lambda config: 1 if config.optimizer == AdamW(0.001) else 0.7
    tuned = tune()
    assert "Nothing clearly faster" in tuned.summary and not tuned.changes and tuned.pays_after is None
    assert resolve(jcomposer.load("search/tuned.yaml")).written == resolve(jcomposer.load("job.yaml")).written | {
        "run_name": None
    }


def test_a_recipe_that_only_suits_the_held_out_examples_is_rejected(world):
    world.worth = lambda config: 4 if isinstance(config.optimizer, Muon) and not is_confirmation(config) else 1
    tuned = tune()
    assert tuned.speedup > 2 and not tuned.is_confirmed and "muon" not in Path("search/tuned.yaml").read_text()


def test_a_recipe_that_fails_on_one_fresh_seed_is_rejected(world):
    world.worth = lambda config: 1 if not isinstance(config.optimizer, Muon) else 1 if config.seed == 1017 else 4
    tuned = tune()
    assert tuned.speedup > 2 and not tuned.is_confirmed


def test_diverging_trials_do_not_end_it_but_a_diverging_job_does(world):
    world.worth = lambda config: 0 if isinstance(config.optimizer, Muon) else 3 if config.schedulers else 1
    assert "schedulers" in tune().changes
    world.worth = lambda config: 0
    with pytest.raises(JComposerError, match="The job diverges"):
        tune(out="other")
    world.worth = lambda config: 1
    assert tune(out="other", batch_size=32).summary  # a folder without a score needs no restart


@pytest.mark.parametrize("budget", [750, 1000, 1700, 4000])
@pytest.mark.parametrize("goal", ["time", "quality"])
def test_it_keeps_its_budget(world, budget, goal):
    if (budget, goal) == (750, "quality"):
        with pytest.raises(JComposerError, match=r"too small.* about 1m40s. It needs 14m\d+s at least"):
            tune(budget=budget, goal=goal)
        assert len(world.launches) == 1
        return
    tuned = tune(budget=budget, goal=goal)
    assert tuned.is_confirmed and budget * 0.8 < world.now <= budget
    if goal == "quality":
        assert tuned.quality["tuned"] > 0.86 and tuned.seconds["tuned"] <= 110 and tuned.best_run.is_dir()


def test_an_interrupted_search_goes_on_and_a_finished_one_runs_nothing(world):
    def interrupted(config, worth=world.worth):
        if len(world.launches) == 4:
            raise KeyboardInterrupt
        return worth(config)

    world.worth = interrupted
    with pytest.raises(KeyboardInterrupt):
        tune()
    first = tune()
    assert world.launches[3].written == world.launches[4].written
    assert first.is_confirmed and sum(each.run_name == "Trial 0" for each in world.launches) == 1
    count = len(world.launches)
    assert tune().changes == first.changes and len(world.launches) == count
    assert tune(budget=1500).is_confirmed and len(world.launches) > count


def test_another_job_in_the_same_folder_is_refused_until_it_is_restarted(world):
    tune()
    with pytest.raises(JComposerError, match="other settings, data or code"):
        tune(batch_size=32)
    with pytest.warns(UserWarning, match="Moved"):
        tune(restart=True)
    assert Path("search/trials.old1/search.json").exists()


@pytest.mark.parametrize("name", ["tuned.yaml", "report.html", "trials/notes.txt"])
def test_no_file_of_the_user_s_is_replaced(world, name):
    (file := Path("search", name)).parent.mkdir(parents=True)
    file.write_text("mine")
    with pytest.raises(JComposerError, match=r"overwritten|other files"):
        tune(restart=True)
    assert file.read_text() == "mine" and not world.launches


def test_a_space_alone_is_an_ordinary_search_with_pins(world):
    world.worth = lambda config: 10 / (1 + math.log10(config.optimizer.lr / 0.03) ** 2)
    space = ["optimizer.lr=1e-4..1.0", "optimizer.eps=1e-6", "weight_decay=0,0.1"]
    tuned = tune(space=space, only_space=True, goal="quality", budget=4000)
    assert 0.01 < tuned.changes["optimizer"]["adamw"]["lr"] < 0.09 and list(tuned.changes) == ["optimizer"]
    searched = [each.optimizer for each in world.launches if each.optimizer.lr != 0.001]
    assert {each.eps for each in searched} == {1e-6} and {each.weight_decay for each in searched} >= {0, 0.1}
    assert world.launches[0].optimizer.eps == 1e-8
    assert "eps=1e-06" in Path("search/report.html").read_text()


def test_a_key_of_the_user_s_keeps_the_search_out_of_it(world):
    tune(space={"optimizer.weight_decay": [0, 0.1], "batch_size": 64}, budget=2000)
    assert {(type(each.optimizer).__name__, each.optimizer.lr, each.batch_size) for each in world.launches} == {
        ("AdamW", 0.001, 64)
    }


@pytest.mark.parametrize(("parallelism", "slots"), [({}, {()}), ({"fsdp": 2}, {("0", "1"), ("2", "3")})])
def test_trials_share_the_gpus_that_the_job_does_not_need(world, monkeypatch, parallelism, slots):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4")
    tune(parallelism=parallelism, budget=2000)
    names = [each.run_name for each in world.launches]
    assert world.gpus == slots and len(set(names)) == len(names)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "10ep"}, "time on the clock"),
        ({"budget": -1}, "time on the clock"),
        ({"goal": "speed"}, "goal"),
        ({"space": ["optimizer.lr"]}, "Cannot read --space"),
        ({"space": ["optimizer.lr=1..0.1"]}, "the lower first"),
        ({"space": ["optimizer.lrr=1,2"]}, "--space optimizer.lrr.*lr"),
        ({"space": ["batch_size=8,-1"]}, "above 0"),
        ({"space": ["seed=1,2"]}, "same for every trial"),
        ({"space": ["eval_subset_num_batches=1"]}, "same for every trial"),
        ({"space": ["train_dataset.num_samples=500,50000"]}, "changes with train_dataset.num_samples"),
        ({"space": ["load_path=https://me:secret@localhost/a,null"]}, "holds a secret"),
        ({"space": {"optimizer": [AdamW(), "sgd"]}}, "by name"),
        ({"load_path": "earlier"}, "load_weights_only"),
        ({"only_space": True}, "nothing to search"),
        ({"also_try": ["mixip"]}, "^--also-try: mixip: is not a known method.*mixup"),
        ({"held_out": {"synthetic": {"shape": [4], "num_samples": 77}}}, "has the examples of val_dataset"),
        ({"held_out": {"synthetic": {"shape": [4], "num_samples": 50000, "split": "train"}}}, "of train_dataset"),
        ({"train_dataset.num_samples": 30, "batch_size": 4}, "only 30 rows.*--held-out"),
    ],
)
def test_bad_input_is_refused_before_any_trial(world, options, message):
    with pytest.raises(JComposerError, match=message):
        tune(**options)
    assert not world.launches and not Path("search").exists()


def test_an_earlier_winner_stays_if_a_later_one_is_rejected(world):
    first = tune()
    world.worth = lambda config: 1 if is_confirmation(config) else 20
    second = tune(budget=2000)
    assert json.loads(Path("search/trials/search.json").read_text())["choices"][-1][1] < 0.2
    assert second.is_confirmed and second.changes == first.changes


def test_a_run_of_the_confirmation_that_crashes_is_repeated(world):
    run, crashes = world.run, [jcomposer.RunError("killed")]

    def crashing(launch, *args):
        if crashes and is_confirmation(resolve(launch.config)):
            raise crashes.pop()
        return run(launch, *args)

    world.run = crashing
    assert "over 3 fresh seeds" in tune().summary and not crashes


def test_trials_that_all_fail_end_the_search_with_their_error(world):
    def failing(launch, *args, run=world.run):
        if launch.config.scale_schedule_ratio != 1:
            raise JComposerError("no such thing")
        return run(launch, *args)

    world.run = failing
    assert "all failed: no such thing" in tune().summary


def test_a_space_alone_takes_a_better_recipe_that_is_slower(world):
    tuned = tune(space={"batch_size": [32, 128]}, only_space=True, goal="quality", budget=3000)
    assert tuned.changes == {"batch_size": 128} and tuned.speedup < 0.6


def test_an_edited_result_is_set_aside(world):
    tune()
    with Path("search/tuned.yaml").open("a") as file:
        file.write("seed: 5\n")
    with pytest.warns(UserWarning, match="Moved"):
        tune()
    assert "seed: 5" in Path("search/tuned.old1.yaml").read_text()
