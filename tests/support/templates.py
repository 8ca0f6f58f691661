"""Real chat templates, as TRL ships them, on a tokenizer of bytes with their tags as tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

TEMPLATES = {
    path.stem: path.read_text()
    for path in sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
    if not path.stem.endswith("_training")
}

_TAG = re.compile(
    r"<[|\uff5c][\w\u2581\"]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]"
    r"|</?(?:think|tool_call|assistant|\w+_of_\w+)>"
)


def family_tokenizer(name, *tags, template=None):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = template or TEMPLATES[name]
    tokenizer.add_tokens(sorted({*_TAG.findall(tokenizer.chat_template), *tags}), True)
    return tokenizer
