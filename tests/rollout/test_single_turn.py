import math
from contextlib import closing

from rlfuse.data import read_tasks
from rlfuse.rollout._records import Request, Sampling
from support.in_process import make_job, run_here
from support.runs import digit_task
from support.tiny_models import save_checkpoint, tiny_model, tiny_tokenizer


def test_a_trajectory_trains_on_the_answer_and_its_end_token(tmp_path):
    rows = [{"prompt": "hi"}]
    settings = {
        "model.path": save_checkpoint(tmp_path, tiny_model(pad_token_id=2)),
        "data.system_prompt": "S",
        "data.prompt_template": "{prompt}!",
    }
    job = make_job(
        settings, train_data=rows, val_data=rows, reward=lambda solution_str, **_: len(solution_str)
    )
    (task,) = read_tasks(rows)
    request = Request(task=task, count=32, sampling=Sampling(max_new_tokens=40), seed=0)
    with closing(job.make_worker(device="cpu")) as worker:
        (group,) = worker.rollout([request])

    ended = [one for one in group.trajectories if not one.truncated]
    assert ended
    for one in ended:
        (segment,) = one.segments
        assert tiny_tokenizer().decode(segment.tokens[:8]) == "<s>S|hi!|>"
        assert segment.tokens[-1] == 2
        assert segment.sampled == (False,) * 8 + (True,) * (len(segment.tokens) - 8)
        assert "</s>" not in one.text
        assert one.reward == len(one.text)


def test_the_learner_replays_the_sets_that_the_sampler_kept(tmp_path):
    keys = {"rollout.top_k": 8, "rollout.top_p": 0.9, "rollout.replay_support": True}
    keys |= {"model.path": save_checkpoint(tmp_path), "rollout.temperature": 0.7, "train.steps": 2}
    for step in run_here(make_job(digit_task(tmp_path) | keys)).metrics:
        assert step["logprob_gap"] < 1e-4
        assert 0 < step["entropy"] < math.log(8)
        assert step["grad_norm"] > 0
