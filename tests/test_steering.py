"""When a run grows, shrinks and restarts, decided without Ray."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.cluster.capacity import Nodes, Seat, Survey
from orchestrator.cluster.sizing import fit, judge
from orchestrator.cluster.steering import Appetite, Steering
from orchestrator.job import Resources
from orchestrator.run.failures import Cause, Failures

GPU, CPU = Nodes(1, 4, 1), Nodes(1, 4, 0)


class Running:
    """A job on named nodes, with its processes placed as Ray might."""

    def __init__(self, nodes, scaled=(), **wanted):
        self.nodes, self.scaled, self.leaving, self.now, self.seats = nodes, scaled, set(), 0, []
        self.request = judge(Resources(**wanted), 8, self.survey().capacity())
        shape = fit(self.request, self.survey().capacity())
        self.steering = Steering(self.request, shape, Appetite(), outage_seconds=120)
        self.steering.worth_growing = True
        self.steering.workers = {rank: self.place(shape.cpus_each, shape.gpus_each) for rank in range(shape.workers)}
        self.open(shape)

    def survey(self):
        free = {name: Counter(CPU=node.cpus, GPU=node.gpus) for name, node in self.nodes.items()}
        for seat in self.seats:
            free.get(seat.node, Counter()).subtract(CPU=seat.cpus, GPU=seat.gpus)
        return Survey(dict(self.nodes), free, self.leaving, self.scaled)

    def place(self, cpus, gpus=0):
        free = self.survey().free
        fitting = [name for name in free if free[name]["CPU"] >= cpus and free[name]["GPU"] >= gpus]
        self.seats.append(Seat(next(name for name in fitting if name not in self.leaving), cpus, gpus))
        return self.seats[-1]

    def open(self, shape):
        self.seats = list(self.steering.workers.values())
        self.steering.opened(shape)
        self.steering.actors = {str(number): self.place(shape.cpus_each_actor) for number in range(shape.actors)}

    def move(self, within):
        for _ in range(within):
            self.now += 1
            if move := self.steering.move(self.survey(), [], self.now):
                return move
        return None


def test_nodes_that_arrive_together_cost_one_restart():
    run = Running({"a": GPU}, workers=(1, 4))
    assert run.move(60) is None
    for name in "bc":
        run.nodes[name] = GPU
        assert run.move(6) is None
    assert run.move(6)[:2] == ("restart", "There is room for 3 workers")


def test_a_run_near_its_end_or_of_a_fixed_size_is_left_alone():
    ending, fixed = Running({"a": GPU}, workers=(1, 4)), Running({"a": GPU}, workers=1, cpus_per_worker=3)
    ending.steering.worth_growing = False
    for run in (ending, fixed):
        run.nodes["b"] = GPU
        assert run.move(60) is None


@pytest.mark.parametrize(
    ("node", "notice", "kind"),
    [("a", True, "restart"), ("a", False, "abandon"), ("b", True, "reopen"), ("b", False, "rebuild")],
)
def test_what_the_loss_of_a_node_costs(node, notice, kind):
    run = Running({"a": GPU, "b": CPU})
    assert run.steering.shape.actors == 7
    run.leaving.add(node) if notice else run.nodes.pop(node)
    move = run.move(1)
    assert move.kind == kind and (node == "a" or move.shape.actors == 3)


def test_a_stall_is_rebuilt_later_each_time_and_never_before_an_outage_is_given_up_on():
    run = Running({"a": GPU})
    for seconds, rebuilt in ((170, False), (190, True), (190, False), (370, True)):
        run.steering.hungry_seconds = seconds
        move = run.move(1)
        assert (move is not None and move.kind == "rebuild") == rebuilt


def test_actors_whose_cpus_another_job_took_are_rebuilt_smaller_within_about_a_minute():
    run = Running({"a": GPU, "b": CPU})
    run.steering.actors = {name: seat for name, seat in run.steering.actors.items() if seat.node == "a"}
    run.steering.hungry_seconds = 61
    assert run.move(1).shape.actors == 3


def test_a_starved_job_asks_for_cpus_until_more_stop_helping():
    run = Running({"a": GPU}, scaled=[GPU, Nodes(50, 4, 0)])

    def train(rate, waiting):
        for _ in range(25):
            run.steering.stepped(rate, 1, waiting)
        return run.move(1) or len(run.steering.wanted)

    assert train(100, 0.01) == 0
    assert train(50, 0.5) == 3
    run.nodes["b"] = CPU
    run.open(run.move(15).shape)
    assert run.steering.shape.actors == 7
    assert train(51, 0.49) == 0  # so the disk is at fault


@given(
    st.lists(st.integers(1, 4), min_size=2, max_size=5), st.integers(1, 4), st.sampled_from(["auto", 1, 2]), st.data()
)
def test_after_any_loss_the_pools_fit_and_stay_as_they_are(cpus, high, cpus_per_worker, data):
    nodes = {str(number): Nodes(1, one, 0) for number, one in enumerate(cpus)}
    run = Running(nodes, workers=(1, high), cpus_per_worker=cpus_per_worker)
    assert run.move(30) is None
    del run.nodes[data.draw(st.sampled_from(sorted(nodes)))]
    if (move := run.move(1)) and move.kind == "rebuild":
        run.open(move.shape)  # fails if an actor has no room
        assert move.shape.actors >= 1 and run.move(30) is None


def test_the_failure_budget():
    died, raised = Cause("its process died.", True), Cause("KeyError: 3.", False)
    failures = Failures(2)
    assert [failures.allow(died, step) for step in (0, 0, 500, 500, 500)] == [True, True, True, True, False]
    assert [failures.allow(raised, 1000) for _ in range(2)] == [True, False]
    assert not Failures(0).allow(died, 0)


def test_workers_give_up_a_gpu_when_the_encoders_node_is_lost():
    run = Running(dict.fromkeys("abcd", GPU), workers=(1, 3), encoders={"actors": 1})
    run.steering.actors["encoder"] = run.place(0, 1)
    del run.nodes["d"]
    assert run.move(1).kind == "restart"
    assert fit(run.request, run.survey().capacity(run.seats)).workers == 2
