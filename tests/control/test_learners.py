"""The learners' numbers, against plain torch and against values that are known."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import distributions

from rlfuse.config import build_config
from rlfuse.control import _job
from rlfuse.control._learner import ClippedAdam
from rlfuse.control._networks import Policy, choose, clipped_gaussian, policy_spec
from rlfuse.control._off_policy import ReplayBuffer, squashed_gaussian
from rlfuse.control._spaces import Experience, Transitions, read_actions, read_states
from support.control_envs import box

ACTIONS = box([-1, -1], [1, 1])


def make_learner(name, actions=ACTIONS, train=None, **algorithm):
    if name in ("sac", "td3"):
        algorithm = {"random_steps": 0, "buffer_size": 500} | algorithm
    settings = {f"algorithm.{key}": value for key, value in algorithm.items()}
    settings |= {f"train.{key}": value for key, value in (train or {}).items()}
    config = build_config({"env.id": "-", "algorithm.name": name, "model.hidden": [8], **settings})
    return _job.make_learner(config, policy_spec(config, read_states(3), read_actions(actions)))


def random_steps(count, seed=0):
    rng = np.random.default_rng(seed)
    states, next_states = rng.standard_normal((2, count, 3), np.float32)
    terminated = rng.random(count) < 0.3
    cut = terminated | (rng.random(count) < 0.3)
    cut[-1] = True
    actions = rng.standard_normal((count, 2), np.float32).clip(-1, 1)
    rewards = rng.standard_normal(count, np.float32)
    return Transitions(states, actions, rewards, next_states, terminated, cut)


def learn(learner, steps):
    return learner.update([Experience(group="", transitions=steps, returns=())])


def plain(mlp, x, activate=torch.relu):
    """The network in float64, by other means than its own."""
    for i, (weight, bias) in enumerate(zip(mlp.weights, mlp.biases, strict=True)):
        x = (activate(x) if i else x.double()) @ weight.double() + bias.double()
    return x


def q(critics, states, actions):
    return plain(critics, torch.cat([states, actions], 1))[..., 0]


def assert_first_gradient(optimizer, loss, module):
    """Adam's first moment, after one step, is a tenth of the gradient."""
    expected = torch.autograd.grad(loss, list(module.parameters()), retain_graph=True)
    ours = [10 * mean for mean in optimizer.state_dict()["means"]]
    assert max(x.abs().max() for x in expected) > 1e-3
    torch.testing.assert_close(ours, list(expected), rtol=1e-4, atol=1e-6)


def one_update(name, **algorithm):
    """The learner after it, its networks before, its batch and the generator of its noise."""
    train = {"batch_size": 32, "critic_lr": 0.01}
    learner = make_learner(name, train=train, updates_per_step=1 / 64, tau=0.25, **algorithm)
    steps = random_steps(64)
    with torch.no_grad():
        for key, x in learner._networks.named_parameters():
            x.mul_(1.5 if "target" in key else 1)
    before = copy.deepcopy(learner._networks)
    generator = torch.Generator().set_state(learner._generator.get_state())
    assert learn(learner, steps).metrics["updates"] == 1
    rows = torch.randint(64, (32,), generator=generator)
    return learner, before, Transitions(*(torch.from_numpy(x)[rows] for x in steps)), generator


def assert_critics_learnt(learner, before, batch, future):
    target = (batch.rewards + 0.99 * ~batch.terminated * future).detach()
    loss = ((q(before.critics, batch.states, batch.actions) - target) ** 2).mean()
    assert_first_gradient(learner._optimizers["critics"], loss, before.critics)


def assert_followed(learner, before, name):
    slow, fast = (learner._networks[key].parameters() for key in (f"target_{name}", name))
    for new, old, online in zip(slow, before[f"target_{name}"].parameters(), fast, strict=True):
        torch.testing.assert_close(new, 0.75 * old + 0.25 * online)


def test_an_update_of_sac_is_the_papers():
    learner, before, batch, generator = one_update("sac", alpha=0.3)

    def draw(states):
        mean, log_std = plain(before.actor, states).chunk(2, 1)
        x = mean + log_std.exp() * torch.randn(32, 2, generator=generator)
        logprobs = distributions.Normal(mean, log_std.exp()).log_prob(x)
        return x.tanh(), (logprobs - (1 - x.tanh() ** 2).log()).sum(1)

    actions, logprobs = draw(batch.next_states)
    future = q(before.target_critics, batch.next_states, actions).amin(0) - 0.3 * logprobs
    assert_critics_learnt(learner, before, batch, future)
    actions, logprobs = draw(batch.states)
    loss = (0.3 * logprobs - q(learner._critics, batch.states, actions).amin(0)).mean()
    assert_first_gradient(learner._optimizers["policy"], loss, before.actor)
    slope = 10 * learner._optimizers["alpha"].state_dict()["means"][0].item()
    assert slope == pytest.approx(-(logprobs.mean().item() - 2), rel=1e-4)
    assert_followed(learner, before, "critics")


def test_an_update_of_td3_is_the_papers():
    options = {"policy_delay": 1, "target_noise": 0.9, "target_noise_clip": 0.8}
    learner, before, batch, generator = one_update("td3", **options)
    noise = 0.9 * torch.randn(32, 2, generator=generator)
    noisy = plain(before.target_actor, batch.next_states).tanh() + noise.clamp(-0.8, 0.8)
    assert (noise.abs() > 0.8).any()
    assert (noisy.abs() > 1).any()
    future = q(before.target_critics, batch.next_states, noisy.clamp(-1, 1)).amin(0)
    assert_critics_learnt(learner, before, batch, future)
    loss = -q(learner._critics, batch.states, plain(before.actor, batch.states).tanh())[0].mean()
    assert_first_gradient(learner._optimizers["policy"], loss, before.actor)
    assert_followed(learner, before, "critics")
    assert_followed(learner, before, "actor")


def test_td3_moves_its_policy_and_targets_only_every_few_updates():
    learner, moved = make_learner("td3", policy_delay=3), []
    for seed in range(6):
        before = learner.state_dict()["networks"]
        learn(learner, random_steps(1, seed))
        after = learner.state_dict()["networks"]
        moved.append({key.split(".")[0] for key in before if not before[key].equal(after[key])})
    everything = {"critics", "actor", "target_critics", "target_actor"}
    assert moved == [{"critics"}, {"critics"}, everything] * 2


def test_an_update_of_ppo_is_the_papers():
    train = {"batch_size": 40, "max_grad_norm": math.inf}
    learner = make_learner("ppo", train=train, epochs=1, gamma=0.9, lam=0.8, entropy_coef=0.3)
    steps = random_steps(40)
    actor, critic = copy.deepcopy(learner.actor), copy.deepcopy(learner._critic)
    learn(learner, steps)

    states, actions, rewards, next_states, terminated, cut = map(torch.from_numpy, steps)
    values, next_values = (plain(critic, x, torch.tanh)[:, 0] for x in (states, next_states))
    deltas = (rewards + 0.9 * next_values * ~terminated - values).detach()
    advantages = deltas.clone()
    for t in reversed(range(39)):
        advantages[t] += 0.9 * 0.8 * advantages[t + 1] * ~cut[t]
    value_loss = ((values - (advantages + values.detach())) ** 2).mean() / 2
    assert_first_gradient(learner._critic_optimizer, value_loss, critic)

    normal = distributions.Normal(plain(actor, states, torch.tanh), actor.log_std.exp())
    tails = torch.where(actions == 1, 1 - normal.cdf(actions), normal.cdf(actions))
    logprobs = torch.where(actions.abs() == 1, tails.log(), normal.log_prob(actions)).sum(1)
    whitened = (advantages - advantages.mean()) / advantages.std()
    loss = -(whitened * logprobs + 0.3 * normal.entropy().sum(1)).mean()
    assert_first_gradient(learner._policy_optimizer, loss, actor)


def test_ppo_clips_against_the_policy_that_acted():
    def drift(clip):
        learner = make_learner("ppo", train={"lr": 0.01}, epochs=30, clip=clip)
        return learn(learner, random_steps(40)).metrics

    tight, loose = drift(0.05), drift(100.0)
    assert tight["clip_fraction"] > 0.2 > loose["clip_fraction"]
    assert abs(tight["approx_kl"]) < abs(loose["approx_kl"])


@pytest.mark.parametrize(("target", "rises"), [(5.0, True), (-5.0, False)])
def test_alpha_rises_when_entropy_is_below_the_target(target, rises):
    learner = make_learner("sac", target_entropy=target, alpha=0.5)
    first, second = (learn(learner, random_steps(10)).metrics for _ in range(2))
    assert (first["entropy"] < target) == (second["entropy"] < target) == rises
    assert (second["alpha"] > first["alpha"] > 0.5) == rises
    assert (second["alpha"] < first["alpha"] < 0.5) != rises


def test_densities_stay_finite_far_out():
    mean = torch.tensor([[30.0], [-30.0]], requires_grad=True)
    _, squashed = squashed_gaussian(mean, torch.zeros(2, 1), torch.zeros(2, 1))
    assert squashed.tolist() == pytest.approx([60 - math.log(4 * math.tau**0.5)] * 2)
    clipped, _ = clipped_gaussian(mean, torch.zeros(1), -torch.ones(2, 1))
    assert torch.autograd.grad((squashed + clipped).sum(), mean)[0].isfinite().all()


@pytest.mark.parametrize(
    ("name", "actions"), [("ppo", 3), ("ppo", ACTIONS), ("sac", ACTIONS), ("td3", ACTIONS)], ids=str
)
def test_the_policy_that_acts_is_the_one_that_learns(name, actions):
    learner, rng = make_learner(name, actions), np.random.default_rng(0)
    actor, state = learner.actor.requires_grad_(False), np.float32([0.3, -0.5, 0.2])
    torch.manual_seed(0)
    for x in actor.parameters():
        x.add_(0.3 * torch.randn_like(x))
    policy = Policy(actor.spec, learner.weights())
    drawn = torch.tensor(np.array([choose(policy, state, rng) for _ in range(3000)]))
    outputs = actor(torch.tensor(state)[None])
    if actions == 3:
        logprobs, _ = actor.evaluate(np.tile(state, (3, 1)), torch.arange(3))
        torch.testing.assert_close(drawn.bincount() / 3000, logprobs.exp(), atol=0.03, rtol=0)
        assert policy.act(state) == logprobs.argmax()
        return

    def expected(noise):
        if name == "sac":
            return squashed_gaussian(*outputs.chunk(2, 1), noise)[0]
        if name == "td3":
            return (outputs.tanh() + 0.1 * noise).clamp(-1, 1)
        return (outputs + actor.log_std.exp() * noise).clamp(-1, 1)

    ours, theirs = (torch.std_mean(x, 0) for x in (drawn, expected(torch.randn(30_000, 2))))
    torch.testing.assert_close(ours, theirs, atol=0.05 * theirs[0].max().item(), rtol=0)
    torch.testing.assert_close(torch.tensor(policy.act(state)), expected(torch.zeros(1, 2))[0])


def test_updates_follow_the_steps_after_the_random_ones():
    learner = make_learner("td3", random_steps=5, updates_per_step=0.5)
    counts = [learn(learner, random_steps(3)).metrics["updates"] for _ in range(5)]
    assert counts == [0, 0, 2, 1, 2]


def test_replay_keeps_the_latest_in_the_memory_that_it_began_with():
    replay, steps = ReplayBuffer(10, 3, 2), random_steps(40)
    steps = steps._replace(rewards=np.arange(40, dtype=np.float32))
    address = replay._rows.data_ptr()
    for start, end in [(0, 4), (4, 13), (13, 37), (37, 40)]:
        replay.add(Transitions(*(x[start:end] for x in steps)))
        restored = ReplayBuffer(10, 3, 2)
        restored.load_state_dict(replay.state_dict())
        batch, again = (x.sample(300, torch.Generator().manual_seed(0)) for x in (replay, restored))
        torch.testing.assert_close(batch, again)
        rows = batch.rewards.long().numpy()
        assert set(rows) == set(range(max(end - 10, 0), end))
        assert (batch.state_actions.numpy() == np.hstack(steps[:2])[rows]).all()
        assert (batch.next_states.numpy() == steps.next_states[rows]).all()
        assert (batch.terminated.numpy() == steps.terminated[rows]).all()
    assert replay._rows.data_ptr() == address
    with pytest.raises(ValueError, match="buffer_size can't grow"):
        ReplayBuffer(20, 3, 2).load_state_dict(replay.state_dict())
    with pytest.raises(ValueError, match=r"buffer_size=\d+ needs .* GiB"):
        ReplayBuffer(10**15, 3, 2)


def test_the_steps_are_adams():
    torch.manual_seed(0)
    ours = [torch.randn(3, 4, requires_grad=True), torch.randn(5, requires_grad=True)]
    theirs = copy.deepcopy(ours)
    optimizer, adam = ClippedAdam(ours, lr=0.1, max_norm=math.inf), torch.optim.Adam(theirs, lr=0.1)
    for _ in range(5):
        gradients = [torch.randn(4, 3).T, torch.randn(1).expand(5)]
        optimizer.apply(gradients)
        for x, gradient in zip(theirs, gradients, strict=True):
            x.grad = gradient.contiguous()
        adam.step()
    torch.testing.assert_close(ours, theirs)


def test_a_gradient_is_clipped_and_one_that_is_not_finite_is_left_out():
    x = torch.ones(2, requires_grad=True)
    optimizer = ClippedAdam([x], lr=0.1, max_norm=1.0)
    assert math.isnan(optimizer.step((x * math.nan).sum()))
    assert x.tolist() == [1, 1]
    assert optimizer.step(x @ torch.tensor([3.0, 4.0])) == 5
    assert optimizer.state_dict()["means"][0].tolist() == pytest.approx([0.06, 0.08])


def test_the_worst_group_is_judged_by_its_latest_episodes():
    learner = make_learner("robust_grpo", robustness_coef=1.0)

    def weights(**groups):
        steps = random_steps(1)
        return learner._row_weights(
            [
                Experience(group=g, transitions=steps._replace(rewards=np.float32([r])), returns=e)
                for g, (r, e) in groups.items()
            ]
        ).tolist()

    assert weights(a=(1, (5.0,)), b=(0, ())) == [1, 3]  # by reward a step, as b has no episode
    assert weights(a=(1, ()), b=(0, (6.0, 8.0))) == [3, 1]
    assert weights(a=(1, (9.0,)), b=(2, ())) == [1, 3]
