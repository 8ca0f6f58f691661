import pytest

from rlfuse.config import DataSection, build_config
from rlfuse.data import read_tasks
from rlfuse.data._splits import load_splits
from rlfuse.rollout._chat import Prompter
from rlfuse.train._preflight import fitting_tasks
from support.tiny_models import save_checkpoint, tiny_tokenizer


def sent(row, tokenizer=None, **keys):
    tokenizer = tokenizer or tiny_tokenizer()
    (task,) = read_tasks([row])
    return tokenizer.decode(Prompter(tokenizer, DataSection(**keys)).encode(task))


def chat(*pairs):
    return {"prompt": [{"role": role, "content": content} for role, content in pairs]}


def test_the_system_prompt_comes_first_and_the_rows_own_stays():
    assert sent({"prompt": "q"}, system_prompt="S") == "<s>S|q|>"
    assert sent(chat(("system", "own"), ("user", "q")), system_prompt="S") == "<s>S\n\nown|q|>"


def test_a_prompt_is_templated_once_or_refused():
    row = {"prompt": "<|im_start|>user\n2+2?<|im_end|>\n<|im_start|>assistant\n"}
    own = tiny_tokenizer()
    own.chat_template = (
        "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n\n"
    )
    tasks = list(read_tasks([{"prompt": "2+2?"}, row]))
    assert Prompter(own, DataSection()).texts(tasks) == [row["prompt"]] * 2
    assert Prompter(tiny_tokenizer(chat=False), DataSection()).texts(tasks)[1] == row["prompt"]
    assert sent({"prompt": "Is <|im_start|> one token?"}).startswith("<s>Is")
    with pytest.raises(ValueError, match=r"row 1: .*chat template already"):
        sent(row, own, system_prompt="S")
    for text in (
        "<s>[INST] 2+2? [/INST]",
        "<start_of_turn>user\n2+2?<end_of_turn>\n<start_of_turn>model\n",
        "Be brief.<\uff5cUser\uff5c>2+2?<\uff5cAssistant\uff5c><think>\n",
    ):
        with pytest.raises(ValueError, match="chat template already"):
            sent({"prompt": text}, own)


def test_the_template_replaces_the_last_user_message():
    row = {**chat(("user", "a"), ("assistant", "b"), ("user", "c")), "unit": "kg"}
    assert sent(row, prompt_template="{prompt} in {extra.unit}") == "<s>a|b|c in kg|>"
    with pytest.raises(ValueError, match=r"row 1: .*\{extra.units\}.*\['unit'\]"):
        sent(row, prompt_template="{extra.units}")


def test_the_template_and_what_it_takes_in_stay_text():
    literal = r" \boxed{} {answer} {prompt.__class__} {{ 7*7 }} %s \1"
    row = {"prompt": r"{extra.x} \g<0>", "answer": "gold", "x": "no"}
    assert sent(row, prompt_template="{prompt}" + literal) == f"<s>{row['prompt']}{literal}|>"


def test_chat_template_arguments_reach_the_template():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "{% if enable_thinking is false %}quick{% endif %}"
    keys = {"chat_template_kwargs": {"enable_thinking": False}}
    assert sent({"prompt": "q"}, tokenizer, **keys) == "<s>q|>quick"
    with pytest.raises(ValueError, match="enable_thinking would do nothing"):
        sent({"prompt": "q"}, **keys)


def test_the_row_that_a_chat_template_refuses_is_named():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "{% if messages[1] %}{{ raise_exception('no') }}{% endif %}"
    tasks = list(read_tasks([{"prompt": "q"}, chat(("system", "S"), ("user", "q"))]))
    with pytest.raises(ValueError, match=r"row 2: the model's chat template refuses it: no"):
        Prompter(tokenizer, DataSection()).texts(tasks)


def test_a_model_without_a_chat_template_takes_a_template_but_no_system_prompt():
    plain = tiny_tokenizer(chat=False)
    assert sent({"prompt": "q"}, plain, prompt_template="Q: {prompt} A:") == "Q: q A:"
    with pytest.raises(ValueError, match=r"row 1: .*no chat template"):
        sent({"prompt": "q"}, plain, system_prompt="S")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("data.prompt_template", "{question}", r"must be a text with \{prompt\}"),
        ("data.chat_template_kwargs.truncation", True, "can't set truncation"),
    ],
)
def test_bad_prompt_keys(key, value, message):
    with pytest.raises(ValueError, match=message):
        build_config({key: value})


@pytest.fixture(scope="module")
def fitting(tmp_path_factory):
    model = save_checkpoint(tmp_path_factory.mktemp("model"))

    def fitting(lengths, **data):
        """The chat template adds three tokens to a prompt's characters."""
        keys = {f"data.{key}": value for key, value in data.items()}
        config = build_config({"model.path": model, "rollout.max_new_tokens": 12, **keys})
        rows = ({"prompt": "x" * (length - 3)} for length in lengths)
        train, _, notes = fitting_tasks(config, *load_splits(config.data, rows, [{"prompt": "x"}]))
        return [len(task.prompt[0]["content"]) + 3 for task in train], notes

    return fitting


def test_over_long_prompts_are_left_out_and_reported(fitting):
    kept, (note,) = fitting([5] * 300 + [41, 40, 90], max_prompt_length=40)
    assert kept == [5] * 300 + [40]
    assert "2 of 303 training tasks" in note
    assert "data.max_prompt_length=40: the data set, row 301 (41 tokens)" in note


def test_the_models_positions_are_a_limit_too(fitting):
    kept, (note,) = fitting([500, 501], max_prompt_length=1000)
    assert kept == [500]
    assert "don't fit the model's 512 positions" in note
    assert fitting([500]) == ([500], [])


def test_the_system_prompt_counts_towards_the_length(fitting):
    assert fitting([8, 9], max_prompt_length=10, system_prompt="S")[0] == [8]


def test_no_task_left_is_an_error(fitting):
    with pytest.raises(ValueError, match=r"row 2: at 11 tokens .*training tasks, so none is left"):
        fitting([12, 11], max_prompt_length=10)


def test_a_task_without_the_algorithms_column_is_found_before_training():
    config = build_config({"algorithm.name": "robust_grpo", "algorithm.group_key": "topic"})
    tasks = list(read_tasks([{"prompt": "a", "topic": "x"}, {"prompt": "b"}]))
    with pytest.raises(ValueError, match=r"row 2 has no .topic"):
        fitting_tasks(config, tasks, tasks)
