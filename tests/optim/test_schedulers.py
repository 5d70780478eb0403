"""The schedules against PyTorch's, from the host and inside `jit`."""

import itertools

import numpy as np
import pytest

import polytape as pt
from polytape import optim
from polytape.optim import lr_scheduler
from tests.pytorch import rounded, store, stored

STEPS = 16


def warm_up(s, optimizer):
    parts = [s.LinearLR(optimizer, 0.1, 1, 4), s.CosineAnnealingLR(optimizer, 7, 0.01)]
    return [s.SequentialLR(optimizer, [*parts, s.LambdaLR(optimizer, lambda t: 0.5**t)], [4, 11])]


SCHEDULES = {
    "step": lambda s, o: [s.StepLR(o, 3)],
    "multi_step": lambda s, o: [s.MultiStepLR(o, [0, 5, 5, 9], 0.5)],
    "exponential": lambda s, o: [s.ExponentialLR(o, 0.9)],
    "constant": lambda s, o: [s.ConstantLR(o)],
    "linear": lambda s, o: [s.LinearLR(o)],
    "linear_to_zero": lambda s, o: [s.LinearLR(o, 1.0, 0.0, 8)],
    "cosine": lambda s, o: [s.CosineAnnealingLR(o, 6, 0.02)],
    "lambda": lambda s, o: [s.LambdaLR(o, [lambda t: 1 / (1 + t), lambda t: 2 ** -(t // 2)])],
    "warm_up": warm_up,
    "two_at_once": lambda s, o: [s.LinearLR(o, 0.2), s.StepLR(o, 4, 0.5)],
}


def two_groups(library=pt):
    groups = [{"params": [library.ones(1)]}, {"params": [library.ones(1)], "lr": 0.3}]
    return library.optim.SGD(groups, lr=0.1)


def prepared(library, name):
    optimizer = two_groups(library)
    return optimizer, SCHEDULES[name](library.optim.lr_scheduler, optimizer)


def rates(optimizer, schedules, steps=STEPS, wrap=lambda step: step):
    step, found = wrap(lambda: [schedule.step() for schedule in schedules]), []
    for _ in range(steps):
        found += [group["lr"] for group in optimizer.param_groups]
        step()
    return found


@pytest.mark.parametrize("name", SCHEDULES)
def test_rates_match_pytorch(reference, name):
    np.testing.assert_allclose(rates(*prepared(pt, name)), stored(__file__)[name], 1e-8, 1e-15)


def test_rates_match_pytorch_inside_jit(engine):
    runs = {name: prepared(pt, name) for name in SCHEDULES}

    @pt.jit
    def step():
        before = pt.stack([rate for _, each in runs.values() for rate in each[0].get_last_lr()])
        for _, schedules in runs.values():
            for schedule in schedules:
                schedule.step()
        return before.reshape(-1, 2)

    found = np.stack([step().numpy() for _ in range(STEPS)], 1).reshape(len(runs), -1)
    np.testing.assert_allclose(found, [stored(__file__)[name] for name in runs], 1e-5, 1e-12)
    assert runs["step"][1][0].last_epoch == STEPS


def test_a_long_schedule_does_not_drift_in_float32(reference):
    optimizer = optim.SGD([pt.ones(1)], lr=1.0)
    step = pt.jit(lr_scheduler.CosineAnnealingLR(optimizer, 3000).step)
    for _ in range(2000):
        step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.25, rel=2e-5)


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("wrap", [lambda step: step, pt.jit], ids=["plain", "jit"])
def test_a_state_dict_resumes_a_schedule(reference, name, wrap):
    first, second = prepared(pt, name), prepared(pt, name)
    rates(*first, 6, wrap)
    for old, new in zip((first[0], *first[1]), (second[0], *second[1]), strict=True):
        new.load_state_dict(old.state_dict())
    assert rates(*second, 10, wrap) == rates(*first, 10, wrap)


def saved_run(name, steps=6, *, with_rates=True):
    """Return the state dicts and the rates that follow. Version 1 state dicts have no rates."""
    optimizer, schedules = prepared(pt, name)
    rates(optimizer, schedules, steps)
    states = [
        {key: x for key, x in schedule.state_dict().items() if with_rates or key != "_last_lr"}
        for schedule in schedules
    ]
    return optimizer.state_dict(), states, rates(optimizer, schedules, 10)


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("with_rates", [True, False])
def test_a_scheduler_resumes_in_any_order_of_creation_and_loading(reference, name, with_rates):
    for steps, place in itertools.product((0, 2, 6), range(3)):
        saved, states, expected = saved_run(name, steps, with_rates=with_rates)
        optimizer, order = two_groups(), ["make", "load"]
        order.insert(place, "optimizer")
        for action in order:
            if action == "optimizer":
                optimizer.load_state_dict(saved)
            elif action == "make":
                schedules = SCHEDULES[name](lr_scheduler, optimizer)
            else:
                for schedule, state in zip(schedules, states, strict=True):
                    schedule.load_state_dict(state)
        assert rates(optimizer, schedules, 10) == expected, (steps, order)


@pytest.mark.parametrize("with_rates", [True, False])
def test_two_schedules_can_each_be_made_and_loaded_in_turn(reference, with_rates):
    saved, states, expected = saved_run("two_at_once", 3, with_rates=with_rates)
    (optimizer := two_groups()).load_state_dict(saved)
    (decay := lr_scheduler.StepLR(optimizer, 4, 0.5)).load_state_dict(states[1])
    (warm := lr_scheduler.LinearLR(optimizer, 0.2)).load_state_dict(states[0])
    assert rates(optimizer, [warm, decay], 10) == expected


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_scheduler_loaded_alone_restores_its_rates_or_raises(reference, name):
    (_, states, expected), (optimizer, schedules) = saved_run(name), prepared(pt, name)
    for schedule, state in zip(schedules, states, strict=True):
        schedule.load_state_dict(state)
    assert rates(optimizer, schedules, 10) == expected
    schedules[0].load_state_dict(saved_run(name, with_rates=False)[1][0])
    with pytest.raises(pt.ArgumentError, match="load the optimizer's state too"):
        schedules[0].step()


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("made_first", [False, True])
def test_a_schedule_that_is_not_loaded_with_its_optimizer_is_refused(reference, name, made_first):
    optimizer, schedules = prepared(pt, name) if made_first else (two_groups(), [])
    optimizer.load_state_dict(saved_run(name)[0])
    schedules = schedules or SCHEDULES[name](lr_scheduler, optimizer)
    for step in (schedules[0].step, pt.jit(schedules[0].step)):
        with pytest.raises(pt.ArgumentError, match="Load the scheduler's state too"):
            step()


def test_a_new_schedule_can_follow_a_loaded_one_or_start_from_the_loaded_rates(reference):
    saved, (state,), _ = saved_run("step", 3)
    optimizer, (old,) = prepared(pt, "step")
    optimizer.load_state_dict(saved), old.load_state_dict(state)
    (other := two_groups()).load_state_dict(saved)
    for group in other.param_groups:
        del group["initial_lr"]
    for each in (optimizer, other):
        found = rates(each, [lr_scheduler.ExponentialLR(each, 0.5)], 2)
        assert found == pytest.approx([0.01, 0.03, 0.005, 0.015])


def test_checkpoints_resume_a_later_schedule_and_a_failed_load_changes_nothing(reference, tmp_path):
    optimizer, (schedule,) = prepared(pt, "warm_up")
    first = rates(optimizer, [schedule], 6)
    pt.save_checkpoint(path := tmp_path / "run", optimizer=optimizer, schedule=schedule, x=0)
    expected = rates(optimizer, [schedule])
    pt.load_checkpoint(path, optimizer=(optimizer := two_groups()))
    pt.load_checkpoint(path, schedule=(schedule := warm_up(lr_scheduler, optimizer)[0]))
    assert rates(optimizer, [schedule]) == expected
    optimizer, (schedule,) = prepared(pt, "warm_up")
    with pytest.raises(pt.CheckpointError):
        pt.load_checkpoint(path, optimizer=optimizer, x=pt.ones(2), schedule=schedule)
    assert rates(optimizer, [schedule], 6) == first


def test_a_schedule_never_records_a_step_again(reference):
    w, recordings = pt.asarray([0.0], requires_grad=True), []
    optimizer = optim.SGD([w], lr=1.0)
    schedule = lr_scheduler.StepLR(optimizer, 1, 0.5)
    step = pt.jit(
        lambda: recordings.append((optimizer.zero_grad(), w.backward(), optimizer.step()))
    )
    for _ in range(3):
        step()
        schedule.step()
    assert w.item() == -1.75 and len(recordings) == 1


def test_a_recording_guards_a_scheduler_option(reference):
    optimizer = optim.SGD([pt.ones(1)], lr=1)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = pt.jit(schedule.step)
    step()
    schedule.gamma = 0.25
    step()
    assert schedule.get_last_lr() == [0.125]


def test_sequential_lr_saves_the_same_step_counts_as_pytorch(reference):
    optimizer, (schedule,) = prepared(pt, "warm_up")
    rates(optimizer, [schedule], 6)
    assert [part["last_epoch"] for part in schedule.state_dict()["_schedulers"]] == [3, 2, -1]


def test_a_subclass_gives_its_own_rates(reference):
    class Inverse(lr_scheduler.LRScheduler):
        def get_lr(self):
            return [base / (1 + self.last_epoch) for base in self.base_lrs]

    optimizer = optim.SGD([pt.ones(1)], lr=6)
    assert rates(optimizer, [Inverse(optimizer)], 3) == [6, 3, 2]


def test_bad_arguments_and_state_dicts_raise(reference):
    optimizer, s = optim.SGD([pt.ones(1)]), lr_scheduler
    step = s.StepLR(optimizer, 2)
    for make, message in [
        (lambda: s.StepLR(optimizer, 0), "step_size"),
        (lambda: s.StepLR(None, 2), "takes an optimizer"),
        (lambda: s.LinearLR(optimizer, 2.0), "start_factor"),
        (lambda: s.LambdaLR(optimizer, [abs, abs]), "each of 1 groups"),
        (lambda: s.SequentialLR(optimizer, [step], [3]), "one milestone fewer"),
        (lambda: s.CosineAnnealingLR(optimizer, 5).load_state_dict(step.state_dict()), "T_max"),
        (pt.jit(s.LambdaLR(optimizer, lambda t: min(t, 1)).step), "lr_lambda gets the step"),
        (lambda: pt.jit(lambda: s.StepLR(optimizer, 2))(), "outside the jit function"),
    ]:
        with pytest.raises(pt.PolytapeError, match=message):
            make()


if __name__ == "__main__":
    import torch

    store(__file__, {name: rounded(rates(*prepared(torch, name))) for name in SCHEDULES})
