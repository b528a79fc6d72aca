import gymnasium as gym
import numpy as np
import pytest

import placement as pl
from placement.envs.gym.registration import ENVIRONMENTS
from placement.envs.gym.rendering import LINE, MARGIN, NAME_WIDTH
from tests.builders import graph_of, two_devices

every = pytest.mark.parametrize("name", ENVIRONMENTS)
# `a` on A from 0 to 2 ms, its tensor on the link until 3 ms, and `b` on B until 8 ms.
PROBLEM = pl.Problem(graph_of({"a": 2, "b": 5}, ["ab"]), two_devices())
ACTIONS = {"Construct": [0, 1], "OneShot": [[0, 1]], "Refine": [0, 1], "Schedule": [[0, 0], [1, 1]]}
CHART = ["A " + "|a".ljust(20, "=") + "." * 60, "B " + "." * 30 + "|b".ljust(50, "=")]


def actions_of(name):
    return ACTIONS[name.split("/")[1].split("-")[0]]


def frames(name, mode, **options):
    env = gym.make(name, problem=PROBLEM, render_mode=f"{mode}_list", **options)
    env.reset(seed=0)
    for action in actions_of(name):
        env.step(action)
    return env.render()


@every
def test_the_text_is_the_schedule(name):
    title, *lines = frames(name, "ansi")[-1].splitlines()
    assert title.startswith("2 of 2 ops in 8.00 ms predicted") and lines == CHART


@every
def test_the_pixels_are_the_schedule_and_all_frames_have_one_size(name):
    *earlier, last = frames(name, "rgb_array")
    assert all(frame.shape == last.shape and frame.dtype == np.uint8 for frame in earlier)
    for device, (start, end) in enumerate([(0, 2), (3, 8)]):
        red, _, blue = last[LINE * (device + 1), NAME_WIDTH:-MARGIN].T
        busy = np.flatnonzero(blue > red)
        assert np.array([busy[0], busy[-1] + 1, len(busy)]) / len(red) * 8 == pytest.approx(
            [start, end, end - start]
        )


@pytest.mark.parametrize("name", ["placement/Construct-v0", "placement/Schedule-v0"])
def test_a_growing_schedule_shows_the_ops_placed_so_far(name):
    empty, half, _ = (frame.splitlines() for frame in frames(name, "ansi"))
    assert empty[0].startswith("0 of 2 ops") and empty[1:] == ["A " + "." * 80, "B " + "." * 80]
    assert half[0].startswith("1 of 2 ops in 2.00 ms") and half[1] == "A " + "|a".ljust(80, "=")


def test_a_backward_sweep_is_drawn_with_time_running_forwards():
    problem = pl.Problem(graph_of({"z": 1, "a": 2, "b": 5}, ["za", "ab"]), two_devices())
    env = gym.make("placement/Construct-v0", problem=problem, render_mode="ansi")
    env.reset(options={"opening": 1})
    for device in (1, 0):
        env.step(device)
    assert env.render().splitlines()[1:] == CHART


def test_refine_shows_a_placement_that_it_has_not_scored_and_counts_no_evaluation():
    env = gym.make("placement/Refine-v1", problem=PROBLEM, render_mode="ansi", start="single", dense=False)
    env.reset()
    assert env.render().startswith("2 of 2 ops in 7.00 ms")
    env.step(1)
    assert env.render().startswith("2 of 2 ops in 8.00 ms") and env.step(0)[4]["evaluations"] == 1


@every
def test_a_vector_renders_each_environment(name):
    envs = gym.make_vec(name, 2, problem=PROBLEM, render_mode="ansi")
    envs.reset(seed=0)
    for action in actions_of(name):
        envs.step(np.array([np.zeros_like(action), action]))
    unsplit, split = envs.render()
    assert unsplit.startswith("2 of 2 ops in 7.00 ms") and split.splitlines()[1:] == CHART


def test_a_name_cannot_steer_the_terminal_or_add_a_line():
    problem = pl.Problem(graph_of({"\x1b[2J\nx": 1}), two_devices())
    env = gym.make("placement/Schedule-v0", problem=problem, render_mode="ansi")
    env.reset()
    env.step([0, 0])
    assert env.render().splitlines()[1] == "A " + r"|\x1b[2J\nx".ljust(80, "=")


def test_an_unknown_mode_is_refused():
    with pytest.raises(pl.InputError, match="did you mean 'ansi'"):
        gym.make_vec("placement/OneShot-v1", 2, render_mode="ansii")
