from contextlib import closing

from rlfuse.data import read_tasks
from rlfuse.rollout._records import Request, Sampling
from support.in_process import make_job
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
