"""What test_ray.py runs inside the namespace. It prints what it saw, as JSON."""

import io
import json
import os
import signal
import time
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import psutil
import ray

from placement import Cluster, Device, InputError, cli, load_graph
from placement.envs.measure.isolation import ray_resources
from placement.envs.measure.workers import Pool
from placement.envs.measure.workers.ray_nodes import RayWorker
from tests.envs.measure.workers.ray_cluster import two_nodes

ROOT = Path(__file__).parents[4]


def raylet():
    return next(process.pid for process in psutil.Process().parents() if process.name() == "raylet")


def meet(name):
    """Ends only when all three run at once."""
    Path(f"{name}.here").touch()
    while len(list(Path().glob("*.here"))) < 3:
        time.sleep(0.05)
    return raylet()


def kill_actor_once():
    if not Path("killed").exists():
        Path("killed").touch()
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(1000)
    return "finished"


def stay(name):
    Path(f"{name}.started").touch()
    while not Path(f"{name}.leave").exists():
        time.sleep(0.05)


def room_for_others(pool, name, hold):
    """Whether another job gets a core of the second node while a task runs there."""
    task = pool.submit(stay, name, hold=hold)
    while not Path(f"{name}.started").exists():
        time.sleep(0.05)
    other = ray.util.placement_group([{"CPU": 1, "second": 0.1}])
    during = other.wait(1 if hold else 300)
    Path(f"{name}.leave").touch()
    task.result().unwrap()
    after = other.wait(300)
    ray.util.remove_placement_group(other)
    return [during, after]


def refusal(**options):
    try:
        Pool(**options).close()
    except InputError as error:
        return str(error)


def command(*words):
    """Its result, and how many calls it sent to Ray."""
    counted = mock.patch.object(RayWorker, "call", autospec=True, side_effect=RayWorker.call)
    with redirect_stdout(io.StringIO()) as printed, counted as sent:
        assert cli.main([*map(str, words), "--json"]) == 0
    return json.loads(printed.getvalue()) | {"calls to Ray": sent.call_count}


def commands(address):
    """The commands that take --ray."""
    from tests.graphs.formats.samples import save
    from tests.real_devices import cluster_file, shared_constant

    model, devices = save(shared_constant(), Path.cwd()), cluster_file(Path.cwd())
    ops = [op.name for op in load_graph(model).ops]
    stages = [{"device": "A", "ops": ops[:1]}, {"device": "B", "ops": ops[1:]}]
    Path("plan.json").write_text(json.dumps({"version": 1, "stages": stages}))
    Path("space.toml").write_text("builtin = false")
    described = ROOT / "examples" / "clusters" / "four-gpus.toml"
    tuned = f"{ROOT}/tests/placement/tune/programs.py:slower"
    on_ray = "--ray", address
    return {
        "compare": command("compare", model, "--cluster", described, "--methods", "single", *on_ray),
        "run": command("run", model, "plan.json", "--cluster", devices, "--seconds", 0.01, *on_ray),
        "place": command("place", model, "--cluster", devices, "--method", "heft", "-o", "p.json", *on_ray),
        "tune": command(
            "tune", tuned, "--store", "s", "--space", "space.toml", "--ray-resource", "second", *on_ray
        ),
    }


def reservations(address):
    """What a worker gets for a plan on a GPU, which only the second node has."""
    cluster = Cluster([Device("host", backend="torch"), Device("gpu", backend="torch", target="cuda:0")])
    with Pool(1, ray=address, resources=ray_resources(cluster)) as pool:
        return [pool.run(os.getenv, name).unwrap() for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")]


def lose_a_node(cluster):
    with Pool(2, ray=cluster.address) as pool:
        tasks = [pool.submit(stay, name) for name in "xy"]
        while len(list(Path().glob("[xy].started"))) < 2:
            time.sleep(0.05)
        cluster.remove_node(*cluster.worker_nodes)
        for name in "xy":
            Path(f"{name}.leave").touch()
        return [task.result().status for task in tasks]


def main():
    seen = {"dead address": refusal(ray="127.0.0.1:9")}
    with two_nodes() as cluster:
        with Pool(ray=cluster.address) as pool:
            seen["size"] = pool.size
            seen["nodes"] = len({outcome.unwrap() for outcome in pool.map(meet, "abc", timeout=300)})
        seen["no such resource"] = refusal(ray=cluster.address, resources={"GPU": 2})
        seen["reserved"] = reservations(cluster.address)
        with Pool(1, ray=cluster.address, env={"COLOUR": "red"}, resources={"second": 0.5}) as pool:
            seen["env"] = pool.run(os.getenv, "COLOUR").value
            seen["shared"] = room_for_others(pool, "shared", None)
            seen["held"] = room_for_others(pool, "held", "cpu")
            seen["killed"] = pool.run(kill_actor_once).value
            seen["crash"] = pool.run(os.abort).status
            seen["hang"] = pool.run(time.sleep, 1000, timeout=0.3).status
        seen |= commands(cluster.address)
        seen["node lost"] = lose_a_node(cluster)
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
