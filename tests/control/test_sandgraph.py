"""The options, results and enhanced trainers that SandGraphX's users know."""

import pytest
import torch

from rlfuse import control
from support.control_envs import box

UNIT = box([-1], [1])
REPLAY = {"hidden": [4], "random_steps": 2, "batch_size": 4, "buffer_size": 20}


def update(trainer, steps=6):
    for n in range(steps):
        trainer.add_experience([n], trainer.act([n]), n % 2, True)
    return trainer.update_policy()


def ppo(**options):
    return update(control.create_ppo_trainer(1, 2, hidden=[4], **options))


def td3(**options):
    return update(control.create_td3_trainer(1, UNIT, **REPLAY, **options))


def test_its_names_are_ours():
    theirs = ppo(learning_rate=0.1, gae_lambda=0.5, clip_ratio=0.01, ppo_epochs=3)
    assert theirs == ppo(lr=0.1, lam=0.5, clip=0.01, epochs=3) != ppo()
    theirs = td3(policy_noise=2, noise_clip=1, policy_freq=3)
    assert theirs == td3(target_noise=2, target_noise_clip=1, policy_delay=3) != td3()
    with pytest.raises(TypeError, match="learning_rate is another name for lr"):
        ppo(lr=1, learning_rate=1)


def test_target_kl_ends_the_updates_and_the_critics_loss_is_scaled():
    assert (ppo(lr=0.1)["updates"], ppo(lr=0.1, target_kl=1e-6)["updates"]) == (10, 2)
    half, whole = (ppo(epochs=1, value_loss_coef=x)["critic_loss"] for x in (0.5, None))
    assert half == whole / 2


def test_a_group_too_small_is_not_the_worst():
    def learn(**options):
        trainer = control.create_grpo_trainer(1, 2, hidden=[4], epochs=2, **options)
        for group, reward in [("few", -9), ("many", 0), ("many", 1)]:
            trainer.add_experience([1], 0, reward, True, group_id=group)
        return trainer.update_policy()["policy_loss"]

    assert learn() > learn(group_size=3) > learn(group_size=2)
    assert learn(group_size=3) == learn(robustness_coef=0)


def test_sacs_alpha_can_be_fixed_and_its_targets_can_wait():
    options = {"alpha": 0.2, "auto_alpha_tuning": False, "target_update_freq": 5}
    trainer = control.create_sac_trainer(1, UNIT, **REPLAY, **options)
    target = trainer._learner._target_critic_weights[0]
    first = target.clone()
    assert update(trainer)["alpha"] == pytest.approx(0.2, rel=1e-6)
    assert torch.equal(target, first)
    update(trainer, 1)
    assert not torch.equal(target, first)


def test_an_update_says_what_it_did():
    trainer = control.create_td3_trainer(1, UNIT, **REPLAY)
    results = [update(trainer, steps) for steps in (0, 2, 1, 1)]
    assert [one["status"] for one in results] == ["insufficient_data"] * 2 + ["updated"] * 2
    assert [one["policy_updated"] for one in results] == [False, False, False, True]


def test_an_enhanced_trainer_learns_as_the_plain_one_and_saves_its_cache(tmp_path):
    options = {"hidden": [4], "persistence_path": tmp_path, "persistence_interval": 2}
    trainer = control.create_enhanced_ppo_trainer(1, 2, cache_size=7, **options)
    assert ppo().items() <= update(trainer).items()
    trainer.update_policy()  # with nothing to learn
    assert not list(tmp_path.iterdir())
    for state, reward in ([9], 0), ([9], 5), ([10], 1):
        trainer.add_experience(state, 1, reward, True)
    trainer.update_policy()
    stats = trainer.get_enhanced_stats()
    assert stats["mean_return"] == 1  # with the 5
    assert {"hits": 1, "misses": 8, "size": 7}.items() <= stats["cache_stats"].items()

    loaded = control.create_optimized_rl_trainer(1, 2, cache_size=7, **options)
    loaded.load(tmp_path / "trainer.pt")
    assert loaded.get_enhanced_stats() == stats
    assert [loaded.cached_reward([9], action) for action in (1, 0)] == [0, None]


def test_the_other_enhanced_trainers():
    robust = control.create_enhanced_grpo_trainer(1, 2, robustness_coef=1, enable_caching=False)
    assert update(robust)["cache_stats"]["size"] == 0
    assert robust.get_enhanced_stats()["algorithm"] == "robust_grpo"
    options = {"algorithm": control.RLAlgorithm.TD3, "cache_policy": "adaptive", **REPLAY}
    result = update(control.create_optimized_rl_trainer(1, UNIT, enable_parallel=True, **options))
    assert (result["policy_updated"], result["cache_stats"]["size"]) == (True, 6)
    for name, value in ("algorithm", "dqn"), ("cache_size", 0), ("persistence_interval", 0):
        with pytest.raises(ValueError, match=f"{name} must be"):
            control.create_optimized_rl_trainer(1, 2, **{name: value})
