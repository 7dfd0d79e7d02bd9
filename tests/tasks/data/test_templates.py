"""Under each template that TRL ships, a chat is learned rightly or is refused."""

import json
import re

import pytest

from tests.tasks.data.chatting import CHATS, NAMES, learned, sequences, trls

pytestmark = pytest.mark.filterwarnings("ignore:.* of the chats")

FAMILIES = ("qwen", "llama", "gemma", "mistral", "deepseek", "glm", "lfm", "gptoss")
TOOLS = {"call", "tools", "parallel", "agent"}
# What those families' templates cannot express.
LIMITS = {
    r"deepseek_r1_distill(_v2)?|deepseekv3_v3|gemma3|lfm2(_v3)?|llama3(_1_v2)?": TOOLS,
    r"mistral(_v2)?|qwen2(_5_vl|_base)?": TOOLS,
    r"gemma|mistral_v3": TOOLS | {"system"},
    r"gemma4(_v[2-46-9])?": {"agent"},  # they keep a thought only beside a call
    r"deepseekv3_v[56]": {"agent"},  # they close the thought before each call
    # They write the system prompt only before a user's turn that ends the chat.
    r"mistral_(7b_v0_3|nemo)": {"system", "agent"},
    r"gptoss": {"parallel"},
    r"llama3_[12]": {"parallel", "agent"},
}
QUICK = ("qwen3_5_nothink", "llama3_1", "gemma4_v10", "deepseekv3_v2", "glm4_7", "gptoss")


def assert_right(template, chat):
    """Lengthening the context changes nothing that is learned, and a reply adds just that."""
    written, stretches = json.dumps(chat), learned(template, chat)
    assert re.findall(r"SAY\d|CTX", "".join(stretches)) == sorted(re.findall(r"SAY\d", written))
    assert not any(re.search(r"SAY\d$|\\\"|'type'", stretch) for stretch in stretches[-1:])
    for text in sequences(template, chat):  # no thought is opened or closed twice
        assert not re.search(r"<think>[⟦\s]*<think>|</think>[⟦\s]*<think>|<think>⟦SAY\d<[^/]", text)
    longer = json.loads(re.sub(r"(SAY|CTX)\d", r"\g<0> and more", written))
    assert learned(template, longer) == [re.sub(r"SAY\d", r"\g<0> and more", s) for s in stretches]


def refused_chats(template):
    refused = set()
    for kind, chat in CHATS.items():
        try:
            assert_right(template, chat)
        except ValueError as error:
            assert "line 1 does not suit the chat template of" in str(error)
            refused.add(kind)
    return refused


def names(chosen):
    return [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in chosen]


@pytest.mark.parametrize("name", names(NAMES))
def test_a_template_as_it_is_published(name):
    refused, model = refused_chats(trls(name)), name.removesuffix("_training")
    assert not refused & {"plain", "turns", "weights"}
    if model.startswith(FAMILIES):
        limits = (kinds for pattern, kinds in LIMITS.items() if re.fullmatch(pattern, model))
        assert refused == next(limits, set())


@pytest.mark.parametrize("name", names(n for n in NAMES if not n.endswith("_training")))
def test_a_changed_copy_that_has_no_marked_version(name):
    assert not refused_chats(trls(name) + "{# a copy #}") & {"plain", "turns", "weights"}
