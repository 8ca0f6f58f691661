"""Rollout workers: tasks in, groups of scored trajectories out. Nothing here is public yet."""

from rlfuse.rollout._batcher import Batcher, BatcherClosedError, BatchFailedError, sample_together
from rlfuse.rollout._chat import Chat
from rlfuse.rollout._checkpoint import (
    choose_attention,
    context_length,
    load_model,
    load_tokenizer,
    locate_model,
)
from rlfuse.rollout._commands import kill_tree, locate_command
from rlfuse.rollout._engines import SamplingWorker, check_engine, make_sampler
from rlfuse.rollout._episodes._worker import EpisodeWorker
from rlfuse.rollout._prompts import Prompter
from rlfuse.rollout._records import (
    Completion,
    Group,
    Prompt,
    Request,
    RolloutWorker,
    Sampler,
    Sampling,
    Segment,
    SegmentBuilder,
    Support,
    Trajectory,
    Weights,
    longest_prefix,
)
from rlfuse.rollout._reward import Reward, make_reward
from rlfuse.rollout._single_turn import SingleTurnWorker
from rlfuse.rollout._tool_calls import Reply, find_parser
from rlfuse.rollout._worlds import make_world
from rlfuse.rollout.environments._dialects import DIALECTS, task_number
from rlfuse.rollout.environments._server import Server

__all__: list[str] = []
