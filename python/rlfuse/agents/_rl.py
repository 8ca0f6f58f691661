"""Train the model behind the proxy, on the loop that `rlfuse train` runs."""

from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rlfuse.agents._adapters import MessagesAdapter
from rlfuse.agents._algorithm import Algorithm, Dataset, block_on, required
from rlfuse.agents._resources import LLM, MAIN_LLM
from rlfuse.config import refuse

if TYPE_CHECKING:
    from rlfuse.config import ConfigSource

# The agent reads the tasks, writes the prompts, uses the tools and gives the rewards.
_SECTIONS = ("model", "data", "algorithm", "rollout", "train", "run", "log")
_DATA_KEYS = ("val_size", "max_prompt_length", "chat_template_kwargs")


class RL(Algorithm):
    """Train the resource `main_llm`. `fit` returns what `rlfuse.train.fit` does.

    `config` is as for `rlfuse.train.fit`: a YAML file's path or a dict, with our keys or verl's.
    """

    _replaces = (MAIN_LLM,)

    def __init__(self, config: "ConfigSource" = None) -> None:
        # Workers import this package too, and have no use for the trainer.
        from rlfuse.train import run_config

        self._config = run_config(config)
        _check_keys(self._config)

    def _prepare(self, train_dataset: Dataset | None, val_dataset: Dataset | None) -> None:
        from rlfuse.agents._tasks import AgentTasks
        from rlfuse.data import hold_out
        from rlfuse.rollout import context_length, load_tokenizer, locate_model
        from rlfuse.train import check_usable, domain_of

        if isinstance(self.adapter, MessagesAdapter):
            raise TypeError("RL needs a TrajectoryAdapter, got a MessagesAdapter")
        train = AgentTasks("train_dataset", required("train_dataset", train_dataset, self))
        size = self._config.data.val_size
        if val_dataset is None:
            self._splits = hold_out(train, size)
        else:
            val = AgentTasks("val_dataset", required("val_dataset", val_dataset, self), size)
            self._splits = train, val
        if self._config.algorithm.group_key is not None:
            for task in train:
                domain_of(
                    task, self._config.algorithm.group_key
                )  # raises where the column is absent
        check_usable(self._config)
        path = locate_model(self._config.model.path)
        self._context = context_length(path)
        if load_tokenizer(path).chat_template is None:
            raise ValueError(f"model.path: agents need a chat template, and {path} has none")

    def run(self, train_dataset: Dataset | None, val_dataset: Dataset | None) -> Any:
        from rlfuse.agents._engine import ChatFormat
        from rlfuse.agents._policy import PolicyWorker
        from rlfuse.agents._sessions import Sessions
        from rlfuse.train import language_job, run_job

        config = self._config
        resources = {**self.initial_resources, MAIN_LLM: LLM(model=config.model.path)}
        published = block_on(self.store.add_resources(resources))
        chat_format = ChatFormat(
            context=self._context,
            tool_format=self.proxy._tool_format,
            max_prompt_tokens=config.data.max_prompt_length,
            template_kwargs=config.data.chat_template_kwargs,
        )
        sessions = Sessions(self.store, published.resources_id, self.adapter)
        with sessions.serving(self.proxy) as driver:
            worker = partial(PolicyWorker, driver=driver, chat_format=chat_format)
            judge = "rewards from the agent"
            job = language_job(config, *self._splits, worker, reward_source=judge, fallible=True)
            objects = ("agent", "train_data", *(() if val_dataset is None else ("val_data",)))
            return run_job(replace(job, objects=objects))


def _check_keys(config: Any) -> None:
    from rlfuse.config import LanguageConfig

    if not isinstance(config, LanguageConfig):
        raise ValueError("RL trains language models; env.id is for Gymnasium runs")
    reason = (
        "doesn't apply to RL: Trainer.fit takes the tasks, and the agent brings its own prompts, "
        "tools and rewards"
    )
    data_keys = [key.name for key in fields(config.data) if key.name not in _DATA_KEYS]
    refuse(config.data, data_keys, reason, prefix="data.")
    for section in fields(config):
        if section.name not in _SECTIONS:
            refuse(getattr(config, section.name), None, reason, prefix=f"{section.name}.")
