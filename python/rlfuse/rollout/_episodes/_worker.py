"""The rollout worker that plays episodes."""

from collections.abc import Sequence

from rlfuse import _user_code
from rlfuse.config import DataSection, EpisodeSection
from rlfuse.rollout._chat import Chat
from rlfuse.rollout._engines import SamplingWorker
from rlfuse.rollout._episodes._episode import Episode, Stage
from rlfuse.rollout._episodes._scheduler import Scheduler
from rlfuse.rollout._episodes._world import World
from rlfuse.rollout._prompts import Prompter
from rlfuse.rollout._records import Group, Request, Sampler
from rlfuse.rollout._reward import Reward, Score


class EpisodeWorker(SamplingWorker):
    """`reward` scores final answers, on top of what the world gives."""

    def __init__(
        self,
        sampler: Sampler,
        world: World,
        config: EpisodeSection,
        data: DataSection,
        reward: Reward | None,
    ) -> None:
        super().__init__(sampler)
        self._reward = reward
        prompter = Prompter(sampler.tokenizer, data)
        hook = _user_code.load(config.turn_reward, "turn reward") if config.turn_reward else None
        self._stage = Stage(
            config=config,
            world=world,
            chat=Chat(
                sampler.tokenizer, template_kwargs=prompter.template_kwargs, **world.chat_options
            ),
            prompter=prompter,
            decode=sampler.text,
            turn_reward=hook,
        )

    def rollout(self, requests: Sequence[Request]) -> list[Group]:
        groups = [[Episode(self._stage, r, index) for index in range(r.count)] for r in requests]
        episodes = [episode for group in groups for episode in group]
        scheduler = Scheduler(self._sampler, self._stage.config.concurrency)
        scheduler.run(episode.script() for episode in episodes)

        scores = dict.fromkeys(episodes, Score(value=0.0))
        if self._reward and (played := [one for one in episodes if one.error is None]):
            answers = [(one.task, one.answer) for one in played]
            scores.update(zip(played, self._reward.score(answers), strict=True))
        return [
            Group(task=r.task, trajectories=tuple(one.trajectory(scores[one]) for one in group))
            for r, group in zip(requests, groups, strict=True)
        ]

    def close(self) -> None:
        self._stage.world.close()
        if self._reward:
            self._reward.close()
        super().close()
