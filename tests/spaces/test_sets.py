"""Sequence and Graph observations: from an environment to a policy, a file and a model."""

import copy
import itertools
import shutil
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import ROOT, box, same_weights
from gymnasium import spaces
from gymnasium.spaces import Dict, Discrete, Graph, GraphInstance, Sequence, Tuple
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv

import ppo
from envs.job_shop import JobShop
from examples.job_shop import ShortestJobFirst
from ppo import InputError, RunError
from ppo.episodes import load_episodes, record, save_episodes

pytestmark = pytest.mark.usefixtures("no_curve")
FIXTURES = ROOT / "tests/fixtures"
POINT = box(1, 3, (2,))
MIXED = Dict(
    at=POINT, kind=Discrete(3, start=2), pair=Tuple([spaces.MultiBinary(2), box(0, 1, (1,))])
)
SPACES = {
    "boxes": Sequence(POINT),
    "stacked boxes": Sequence(POINT, stack=True),
    "categories": Sequence(Discrete(4, start=1)),
    "dicts": Sequence(MIXED),
    "stacked dicts": Sequence(MIXED, stack=True),
    "tuples": Sequence(Tuple([POINT, spaces.MultiDiscrete([2, 3])])),
    "stacked tuples": Sequence(Tuple([POINT, Discrete(2)]), stack=True),
    "images": Sequence(spaces.Box(0, 255, (8, 8), np.uint8)),
    "sequences": Sequence(Dict(n=Discrete(2), inner=Sequence(POINT))),
    "graph": Graph(POINT, box(0, 1, (3,))),
    "graph of categories": Graph(Discrete(3), Discrete(2)),
    "graph without edges": Graph(POINT, None),
    "inside": Dict(a=Tuple([Sequence(POINT), Discrete(2)]), g=Graph(POINT, Discrete(2)), x=POINT),
}
SMALL = {"num_envs": 2, "rollout_length": 6, "minibatch_size": 12, "epochs": 1, "workers": 0}
SMALL |= {"steps": 24, "hidden": [8], "seed": 0, "eval_episodes": 0, "quiet": True}
SMALL |= {"max_elements": 8, "max_edges": 12}


def sample(space, rng, size=None):
    """Of up to 5 elements, and often of none."""
    if isinstance(space, Dict):
        return {key: sample(part, rng, size) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(sample(part, rng, size) for part in space)
    count = int(rng.integers(6)) if size is None else size
    if isinstance(space, Sequence):
        each = tuple(sample(space.feature_space, rng) for _ in range(count))
        return stacked(space.feature_space, each) if space.stack else each
    if isinstance(space, Graph):
        nodes = stacked(space.node_space, [sample(space.node_space, rng) for _ in range(count)])
        if not (count and (number := int(rng.integers(2 * count)))):
            return GraphInstance(nodes, None, None)
        edge, links = space.edge_space, rng.integers(count, size=(number, 2), dtype=np.int32)
        return GraphInstance(
            nodes, edge and stacked(edge, [sample(edge, rng) for _ in links]), links
        )
    space.seed(int(rng.integers(2**31)))
    return space.sample()


def stacked(space, each):
    batch = gym.vector.utils.create_empty_array(space, len(each))
    return gym.vector.utils.concatenate(space, each, batch) if each else batch


class Shows(gym.Env):
    """Pays the action, for four random observations."""

    def __init__(self, kind="boxes", size=None, choices=6):
        self.observation_space, self.size = copy.deepcopy(SPACES[kind]), size
        self.action_space = Discrete(choices)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return sample(self.observation_space, self.np_random, self.size), {"time": 0}

    def step(self, action):
        self.time += 1
        obs = sample(self.observation_space, self.np_random, self.size)
        return obs, float(action), False, self.time == 4, {}


def plain_return(policy, env, seed):
    policy.reset()
    obs, total = env.reset(seed=seed)[0], 0
    for _ in range(4):
        obs, reward, *_ = env.step(policy.predict(obs))
        total += reward
    return total


def padded_batch(space, observations):
    """As a vector environment's rows."""
    envs = [partial(Fixed, space, obs) for obs in observations]
    with ppo.parallelEnv(envs, workers=0, max_elements=8, max_edges=12) as made:
        return made.reset()


class Fixed(gym.Env):
    action_space = Discrete(8)

    def __init__(self, space, obs):
        self.observation_space, self.obs = space, obs

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, 0.0, True, False, {}


def shaken(policy):
    """Far from even in its actions, and with values that aren't zero."""
    generator = torch.Generator().manual_seed(0)
    for weight in policy.parameters():
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return policy


QUICK = "stacked boxes", "dicts", "graph without edges", "inside"


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.slow] * (k not in QUICK)) for k in SPACES]
)
def test_each_kind_trains_resumes_and_plays(kind):
    env = partial(Shows, kind)
    settings = SMALL | {"choose_from": ["g"] if kind == "inside" else True, "lr": 0.05}
    whole = ppo.train(env, **settings)
    assert max(np.abs(whole.metrics["kl"])) < 1e-6
    resumed = ppo.train(env, resume=ppo.train(env, **settings, pause_at=1).dir, quiet=True)
    assert same_weights(resumed.policy, whole.policy)
    loaded = ppo.load(whole.dir)
    expected = [plain_return(loaded, env(), seed) for seed in (5, 6)]
    assert ppo.evaluate(loaded, env, episodes=2, seed=5).returns == expected


class Listener:
    def __init__(self):
        self.seen = []

    def predict(self, obs):
        self.seen.append(obs)
        return 0


@pytest.mark.parametrize("kind", SPACES)
def test_a_rule_of_the_users_gets_the_observation_as_the_environment_gave_it(kind):
    ppo.evaluate(rule := Listener(), partial(Shows, kind, 3), episodes=1, seed=2)
    given, seen = Shows(kind, 3).reset(seed=2)[0], rule.seen[0]
    assert data_equivalence(seen, given, exact=True)


def test_a_policy_gets_sets_padded_with_flags():
    links, space = (
        np.array([[1, 0]]),
        Dict(g=Graph(box(0, 9, ()), Discrete(3, start=1)), s=Sequence(Discrete(9))),
    )
    obs = {"g": GraphInstance(np.array([7.0, 8.0]), np.array([3]), links), "s": [4, 5, 6]}
    with ppo.parallelEnv(
        lambda: Fixed(space, obs), 1, workers=0, max_elements=3, max_edges=2
    ) as envs:
        rollout = ppo.collect_trajectories(envs, ppo.ActorCritic(space, Fixed.action_space), 1)
    found = {
        key: {k: x[0].tolist() for k, x in part.items()} for key, part in rollout.states.items()
    }
    assert found["s"] == {"elements": [4, 5, 6], "present": [True] * 3}
    assert found["g"] == {
        "nodes": [7, 8, 0], "present": [True, True, False], "edges": [3, 1],
        "edge_links": [[1, 0], [0, 0]], "edge_present": [True, False],
    }  # fmt: skip


@pytest.mark.parametrize("kind", ["stacked dicts", "sequences", "inside"])
def test_a_vector_environment_gives_the_same_batches(kind):
    env, limits = partial(Shows, kind), {"max_elements": 7, "max_edges": 10}
    ours = ppo.parallelEnv(env, 3, seed=1, workers=0, **limits)
    theirs = ppo.parallelEnv(SyncVectorEnv([env] * 3), seed=1, **limits)
    assert data_equivalence(ours.reset(), theirs.reset(), exact=True)
    assert data_equivalence(ours.step([0] * 3)[0], theirs.step([0] * 3)[0], exact=True)


def test_statistics_are_those_of_the_elements_alone():
    rng, space = np.random.default_rng(0), SPACES["graph"]
    graphs = [sample(space, rng) for _ in range(9)]
    normalizer, batch = ppo.nn.ObservationNormalizer(space), padded_batch(space, graphs)
    normalizer.update(padded_batch(space, [sample(space, rng, 0)]))
    normalizer.update(batch)
    for key, flags in [("nodes", "present"), ("edges", "edge_present")]:
        every = np.concatenate([getattr(g, key) for g in graphs if getattr(g, key) is not None])
        expected = (every - every.mean(0)) / every.std(0)
        assert normalizer(batch)[key][batch[flags]].numpy() == pytest.approx(expected, abs=1e-4)


def test_neither_order_nor_padding_nor_other_rows_matter():
    rng, space = np.random.default_rng(1), SPACES["graph"]
    policy = shaken(ppo.ActorCritic(space, Fixed.action_space, choose_from=True, seed=0))
    for _ in range(5):
        nodes, edges = rng.uniform(1, 3, (5, 2)), rng.random((7, 3))
        links, new, order = rng.integers(5, size=(7, 2)), rng.permutation(5), rng.permutation(7)
        graph = GraphInstance(nodes, edges, links)
        moved = GraphInstance(nodes[new.argsort()], edges[order], new[links][order])
        batch = padded_batch(space, [moved] * 5 + [sample(space, rng, 6)])
        batch["nodes"][~batch["present"]] = batch["edges"][~batch["edge_present"]] = 99
        first = policy.act(padded_batch(space, [graph] * 5), torch.arange(5))
        second = policy.act(batch, torch.tensor([*new, 0]))
        assert first["log_pi_a"].exp().sum().item() == pytest.approx(1, abs=1e-5)
        assert first["log_pi_a"].std() > 0.01
        assert all(first[k].allclose(second[k][:5], atol=1e-3) for k in ("log_pi_a", "ent", "v"))


@pytest.mark.parametrize("edge_space", [None, Discrete(2)])
def test_the_encoder_follows_links_their_direction_and_their_features(edge_space):
    space, nodes = Graph(POINT, edge_space), np.array([[1, 1], [2, 2], [3, 1]])
    cases = [([[0, 1]], [0]), ([[1, 0]], [0]), ([[0, 2]], [0]), (None, None), ([[0, 1]], [1])]
    cases = cases if edge_space else [(links, None) for links, _ in cases[:-1]]
    batch = padded_batch(space, [GraphInstance(nodes, edges, links) for links, edges in cases])
    assert torch.pdist(ppo.nn.Encoder(space)(batch)).min() > 0.01


def test_a_limit_is_named_and_can_be_raised():
    env, larger = partial(Shows, "graph"), partial(Shows, "graph", 9)
    run = ppo.train(env, **SMALL, pause_at=1)
    with pytest.raises(
        RunError, match=r"9 elements in observation, past the limit of 8 .*max-elements"
    ):
        ppo.evaluate(run.policy, larger, episodes=1)
    with pytest.raises(RunError, match=r"edges in observation, past the limit of 2 .*max-edges"):
        ppo.evaluate(run.policy, env, episodes=9, seed=0, max_edges=2)
    scored = ppo.evaluate(run.policy, larger, episodes=1, seed=0, max_elements=9, max_edges=20)
    assert scored.returns == [plain_return(run.policy, larger(), 0)]
    resumed = ppo.train(env, resume=run.dir, max_elements=30, quiet=True)
    assert (
        resumed.steps == 24 and ppo.evaluate(resumed.dir, larger, episodes=1, max_edges=20).lengths
    )


@pytest.mark.parametrize(
    ("kind", "obs", "message"),
    [
        ("boxes", 3, "3 as observation, where a sequence is due"),
        ("boxes", [[1, 2, 3]], r"shape \(1, 3\), where \(1, 2\) is due"),
        ("boxes", [[1, 2], [1, np.nan]], r"NaN in observation\['elements'\]\[1, 1\]"),
        ("categories", [1, 9], r"9 in observation\['elements'\]\[1\]"),
        ("dicts", [{"at": [1, 1]}], r"no observation\['kind'\]"),
        ("stacked tuples", ([[1, 1]], [0, 1]), r"2 of observation\[1\], where 1 are due"),
        ("graph", [[1, 1]], "where a GraphInstance is due"),
        ("graph", GraphInstance([[1, 1]], None, [[0, 0]]), "of different lengths"),
        ("graph without edges", GraphInstance([[1, 1]], None, [[0, 1]]), "none of its 1 nodes"),
    ],
)
def test_a_wrong_observation_is_named(kind, obs, message):
    with pytest.raises(InputError, match=message):
        ppo.ActorCritic(SPACES[kind], Discrete(2)).predict(obs)


@pytest.mark.parametrize(
    ("space", "actions", "keys", "message"),
    [
        (POINT, Discrete(2), True, "needs a Sequence or Graph"),
        (SPACES["inside"], Discrete(2), True, r"must name one of a\.0, g\."),
        (SPACES["inside"], Discrete(2), "x", "and not 'x'"),
        (SPACES["boxes"], POINT, True, "has 0"),
    ],
)
def test_a_choice_that_has_no_set_is_refused(space, actions, keys, message):
    with pytest.raises(InputError, match=message):
        ppo.ActorCritic(space, actions, choose_from=keys)


def test_the_critic_alone_may_see_a_part_of_each_element():
    rng = np.random.default_rng(0)
    given = {"choose_from": True, "critic_only": "elements.kind", "seed": 0}
    policy, obs = (
        shaken(ppo.ActorCritic(SPACES["dicts"], Discrete(5), **given)),
        sample(SPACES["dicts"], rng, 5),
    )
    without = [{key: x for key, x in element.items() if key != "kind"} for element in obs]
    assert policy.predict(without) == policy.predict(obs)


def test_episodes_are_recorded_and_saved():
    env = partial(Shows, "inside")
    episodes = record(ppo.train(env, **SMALL).policy, env, 2, seed=3, workers=0)
    save_episodes(episodes, "demos.safetensors")
    kept, first = load_episodes("demos.safetensors")[0].obs["g"], env().reset(seed=3)[0]
    assert np.array_equal(kept["nodes"][0][kept["present"][0]], first["g"].nodes)


@pytest.mark.slow
def test_the_number_of_workers_changes_nothing():
    runs = [ppo.train(partial(Shows, "inside"), **SMALL | {"workers": n}) for n in (0, 2)]
    assert same_weights(runs[0].policy, runs[1].policy)


def test_a_batch_that_was_padded_to_another_limit_fits():
    space = SPACES["categories"]
    batch = padded_batch(space, [(1, 4, 2)])
    one = partial(Fixed, space, {key: x[0] for key, x in batch.items()})
    with ppo.parallelEnv(one, 1, workers=0, max_elements=4) as envs:
        assert envs.reset()["elements"].tolist() == [[1, 4, 2, 1]]
    with pytest.raises(RunError, match="3 elements in observation, past the limit of 2"):
        ppo.parallelEnv(one, 1, workers=0, max_elements=2).reset()


def test_a_stored_run_that_left_sets_out_goes_on_without_them():
    env = partial(Shows, "inside")
    shutil.copytree(FIXTURES / "sets-left-out-v3", "run")
    assert ppo.evaluate("run", env, episodes=1, seed=0).lengths == [4]
    run = ppo.train(env, resume="run", quiet=True)
    assert run.steps == 24 and list(run.policy.observation_space) == ["x"]


def test_stored_sets_and_pairs_open():
    scored = ppo.evaluate(FIXTURES / "job-shop-v3.safetensors", JobShop, episodes=3, seed=0)
    assert scored.returns == [-104, -78, -114]
    episodes = load_episodes(FIXTURES / "graph-episodes-v1.safetensors")
    assert str(episodes.observation_space) == f"Graph({POINT}, {box(0, 1, (3,))})"
    assert episodes[0].obs["present"].tolist() == [[True, True, False]] * 5


def test_a_job_shops_return_is_minus_the_end_of_a_schedule_that_holds():
    env, rule, spans = JobShop(), ShortestJobFirst(), []
    (obs, _), total, has_ended = env.reset(seed=0), 0, False
    while not has_ended:
        index, machine = action = rule.predict(obs)
        job, duration = env.waiting[index], obs["jobs"][index, machine]
        obs, reward, has_ended, _, _ = env.step(action)
        spans.append((job, machine, env.free[machine] - duration, env.free[machine]))
        total += reward
    for first, second in itertools.combinations(spans, 2):
        assert first[3] <= second[2] or (first[0] != second[0] and first[1] != second[1])
    assert len(spans) == 3 * len(env.done) and total == -max(span[3] for span in spans)


class Pair:
    """Two agents, whose observations are of different kinds."""

    metadata, possible_agents = {}, ["a", "b"]

    def __init__(self):
        self.own = {"a": Shows("graph"), "b": Shows("dicts", choices=7)}

    def observation_space(self, agent):
        return self.own[agent].observation_space

    def action_space(self, agent):
        return self.own[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.own)
        return {agent: env.reset(seed=seed)[0] for agent, env in self.own.items()}, {}

    def step(self, actions):
        steps = {agent: self.own[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, step in steps.items() if not step[3]]
        return tuple({agent: step[k] for agent, step in steps.items()} for k in range(5))


def test_agents_with_memory_choose_among_their_own_elements():
    run = ppo.train(Pair, **SMALL, recurrent=True, choose_from="a,b")
    assert max(np.abs(run.metrics["kl"])) < 1e-6
    for agent, kind in [("a", "graph"), ("b", "dicts")]:
        obs = sample(SPACES[kind], np.random.default_rng(0), 2)
        assert {run.policy.predict(obs, False, agent=agent) for _ in range(20)} == {0, 1}


class Pointed(gym.Env):
    """Pays for the node at which the edge from the highest one ends."""

    observation_space = Graph(box(0, 1, (1,)), None)

    def __init__(self, fewest=5, most=10):
        self.sizes, self.action_space = (fewest, most + 1), Discrete(most)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(*self.sizes)
        ends, nodes = self.np_random.permutation(count), self.np_random.random((count, 1)) / 2
        nodes[highest := self.np_random.integers(count)] = 1
        self.best = ends[highest]
        self.obs = GraphInstance(nodes, None, np.column_stack([np.arange(count), ends]))
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.best), True, False, {}


@pytest.mark.slow
def test_what_it_learns_on_5_to_10_nodes_holds_on_20():
    given = {"steps": 1536, "num_envs": 16, "rollout_length": 8, "minibatch_size": 64, "epochs": 2}
    given |= {"max_elements": 10}
    policy = ppo.train(Pointed, **SMALL | given, lr=3e-3, choose_from=True).policy
    larger = {"fewest": 20, "most": 20}
    assert (
        ppo.evaluate(
            policy, episodes=40, env=Pointed, env_kwargs=larger, max_elements=20, max_edges=20
        ).mean
        > 0.9
    )


@pytest.mark.slow
def test_an_exported_model_takes_sets_of_any_size():
    onnxruntime = pytest.importorskip("onnxruntime")
    rng, space = np.random.default_rng(0), SPACES["graph"]
    policy = shaken(ppo.ActorCritic(space, Discrete(99), choose_from=True, seed=0))
    model = onnxruntime.InferenceSession(ppo.export(policy, "policy.onnx"))
    for count in (1, 3, 20, 90):
        nodes, edges = rng.uniform(1, 3, (count, 2)), rng.random((2 * count, 3))
        links = rng.integers(count, size=(2 * count, 2), dtype=np.int32)
        given = {"nodes": nodes.astype("f"), "edges": edges.astype("f"), "edge_links": links}
        given |= {"present": np.ones(count, bool), "edge_present": np.ones(2 * count, bool)}
        (action,) = model.run(None, {f"observation.{key}": x[None] for key, x in given.items()})
        assert action[0] == policy.predict(GraphInstance(nodes, edges, links))
