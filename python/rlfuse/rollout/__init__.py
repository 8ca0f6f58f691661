"""Rollout workers: tasks in, groups of scored trajectories out."""

from rlfuse.rollout._batcher import Batcher, BatcherClosedError, BatchFailedError, sample_together
from rlfuse.rollout._chat import Chat, Prompter
from rlfuse.rollout._checkpoint import (
    choose_attention,
    context_length,
    freeze_encoders,
    load_model,
    load_tokenizer,
    locate_model,
    model_class,
    on_device,
    save_model,
    short_rope_length,
    vocabulary_size,
)
from rlfuse.rollout._episode import EpisodeWorker, make_interaction
from rlfuse.rollout._reader import CheckpointReader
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
from rlfuse.rollout._replies import Reply, ReplyParser, find_parser
from rlfuse.rollout._reward import Reward, make_reward
from rlfuse.rollout._weights import as_array, buckets, merged
from rlfuse.rollout._worker import SamplingWorker, SingleTurnWorker, check_engine, make_sampler
from rlfuse.rollout.environments._agentgym import DIALECTS, task_number
from rlfuse.rollout.environments._servers import EnvironmentServers

__all__ = ["Segment", "Support", "Trajectory"]
