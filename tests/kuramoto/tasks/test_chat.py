import json
import re

import datasets
import pytest
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from kuramoto_hf import load_kuramoto
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny

LOOP = "{%% for m in messages %%}%s{%% endfor %%}"
GENERATION_PROMPT = "{{ '<|start|>assistant\\n' if add_generation_prompt }}"
PLAIN_GENERATION_PROMPT = "{{ 'assistant: ' if add_generation_prompt }}"
TAGGED = "<|start|>{{ m.role }}\n{{ %s }}<|end|>\n"
# A template, and the target text around each reply.
TEMPLATES = {
    "tags": ("{{ bos_token }}" + LOOP % (TAGGED % "m.content") + GENERATION_PROMPT, "{}<|end|>"),
    "trimming": ("{{ bos_token }}" + LOOP % (TAGGED % "m.content | trim") + GENERATION_PROMPT, "{}<|end|>"),
    "generation markers that leave out the terminator": (
        "{{ bos_token }}"
        + LOOP % "{{ m.role }}: {% generation %}{{ m.content }}{% endgeneration %}<|end|>"
        + PLAIN_GENERATION_PROMPT,
        "{}<|end|>",
    ),
    "no generation prompt": ("{{ bos_token }}" + LOOP % (TAGGED % "m.content"), "<|start|>assistant\n{}<|end|>"),
    "system prompt moved to the last question": (
        "{{ bos_token }}"
        + LOOP
        % (
            "{% if m.role == 'user' %}[INST] {{ messages[0].content if loop.last }}{{ m.content }} [/INST]"
            "{% elif m.role == 'assistant' %} {{ m.content }} {{ eos_token }}{% endif %}"
        ),
        " {} </s>",
    ),
    "a thought before the last reply only": (
        "{{ bos_token }}"
        + LOOP % (TAGGED % "('<think></think>' if loop.last and m.role == 'assistant' else '') + m.content")
        + GENERATION_PROMPT,
        "<think></think>{}<|end|>",
    ),
    "none": (None, "{}</s>"),
}
# Replies that also occur in the scaffolding and in the questions.
REPLIES = ["assistant", "Olá 👋\nuser", "again"]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say assistant"},
    {"role": "assistant", "content": REPLIES[0]},
    {"role": "user", "content": "again"},
    {"role": "assistant", "content": REPLIES[1]},
    {"role": "user", "content": "again"},
    {"role": "assistant", "content": REPLIES[2]},
]


@pytest.fixture
def chat(job, tmp_path):
    """Return the text of the last example, and the target spans of all examples."""

    def build(record, template=TEMPLATES["tags"][0], name="chat.jsonl", **overrides):
        file = tiny.write_records(tmp_path / name, [record])
        if template:
            (tmp_path / "template.jinja").write_text(template)
            overrides["chat_template"] = tmp_path / "template.jinja"
        prepared = job(train_file=file, validation_file=file, **overrides)
        formatted = "".join(prepared.task.show(example) for example in prepared.splits.train)
        return prepared.task.decode_tokens(prepared.splits.train[-1]["input_ids"]), re.findall(
            r"(?s)\[\[(.*?)\]\](?!\])", formatted
        )

    return build


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_replies_and_their_terminators_are_targets(chat, name):
    template, around = TEMPLATES[name]
    text, targets = chat({"messages": [*MESSAGES, {"role": "user", "content": "unanswered"}]}, template)
    assert targets == [around.format(reply) for reply in REPLIES]
    assert text.rindex("<s>") == 0


def test_template_without_a_terminator_gets_the_end_token(chat):
    assert chat({"messages": MESSAGES[:3]}, LOOP % "{{ m.role }}: {{ m.content }}\n" + PLAIN_GENERATION_PROMPT)[1] == [
        "assistant\n</s>"
    ]


def test_tool_call_is_a_target_and_its_result_is_not(chat):
    template = LOOP % (TAGGED % "m.tool_calls[0].function | tojson if m.tool_calls else m.content") + GENERATION_PROMPT
    call = {"role": "assistant", "tool_calls": [{"name": "half", "arguments": {"x": 1.5}}]}
    messages = [MESSAGES[1], call, {"role": "tool", "content": "0.75"}, MESSAGES[2]]
    assert chat({"messages": messages}, template)[1] == [
        json.dumps(call["tool_calls"][0]) + "<|end|>",
        "assistant<|end|>",
    ]


def test_conversation_formats_give_the_same_example(chat):
    expected = chat({"messages": MESSAGES[1:3]})
    sharegpt = [{"from": "human", "value": "Say assistant"}, {"from": "gpt", "value": "assistant"}]
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in MESSAGES[1:3]]
    assert chat({"conversations": sharegpt}) == expected
    assert chat({"messages": parts}) == expected
    assert chat({"messages": json.dumps(MESSAGES[1:3])}, name="chat.csv") == expected
    assert chat({"prompt": "Say assistant", "completion": "assistant"}, chat=True) == expected


def test_replies_in_the_prompt_are_not_targets(chat):
    assert chat({"prompt": MESSAGES[:6], "completion": MESSAGES[6:]})[1] == ["again<|end|>"]


def test_truncated_conversation_keeps_the_replies_that_fit(chat):
    assert chat({"messages": MESSAGES}, max_length=100)[1] == ["assistant<|end|>", "Olá 👋\nuse"]


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        ([{"role": "asistant", "content": "x"}], TEMPLATES["tags"][0], "line 1: a message has the role 'asistant'"),
        (["hello"], TEMPLATES["tags"][0], "line 1: expected a message"),
        (MESSAGES, "{{ raise_exception('no system role') }}", "line 1: the chat template rejects .* no system role"),
        (MESSAGES, "{{ messages[0].content }}", "line 1: the chat template omits a message with the role 'assistant'"),
    ],
)
def test_invalid_conversation_is_reported_with_its_line(chat, messages, template, message):
    with pytest.raises(UserError, match=message):
        chat({"messages": messages}, template)


@pytest.mark.pretrained
def test_pretrained_template_without_generation_markers_is_supported(chat):
    text, targets = chat({"messages": MESSAGES}, None, model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct")
    assert targets == [reply + "<|im_end|>" for reply in REPLIES]
    assert text.startswith("<|im_start|>system")


BREW = {"name": "brew", "parameters": {"type": "object", "properties": {"cups": {"type": "number"}}}}
DIM = {"name": "dim", "parameters": {"type": "object", "properties": {"room": {"type": "string"}}}}


def build_tool_record(tool, arguments):
    call = {"type": "function", "function": {"name": tool["name"], "arguments": arguments}}
    reply = {"role": "assistant", "content": "Wait.", "tool_calls": [call]}
    return {"messages": [MESSAGES[1], reply, {"role": "tool", "content": "done"}, MESSAGES[2]], "tools": [tool]}


def test_tool_call_formats_give_the_same_example(chat):
    def build_example(record):
        return chat(record, None, model="roomy")

    expected = build_example(build_tool_record(BREW, {"cups": 1.5}))
    call = {"name": "brew", "arguments": {"cups": 1.5}}
    assert expected[1] == [f"Wait.<tool_call>{json.dumps(call)}</tool_call></s>", "assistant</s>"]
    assert json.dumps([BREW]) in expected[0]
    assert build_example(build_tool_record(BREW, '{"cups": 1.5}')) == expected
    assert build_example(build_tool_record(BREW, {"cups": 1.5, "room": None})) == expected
    legacy = [
        {"role": "assistant", "content": "Wait.", "function_call": {"name": "brew", "arguments": '{"cups": 1.5}'}},
        {"role": "function", "name": "brew", "content": "done"},
    ]
    assert build_example({"messages": [MESSAGES[1], *legacy, MESSAGES[2]], "functions": [BREW]}) == expected
    parts = [
        {
            "role": "assistant",
            "content": [
                {"type": "text", "text": "Wait."},
                {"type": "tool_use", "name": "brew", "input": {"cups": 1.5}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "content": "done"}]},
    ]
    assert build_example({"messages": [MESSAGES[1], *parts, MESSAGES[2]], "tools": [BREW]}) == expected
    sharegpt = {"human": "Say assistant", "gpt": "Wait.", "function_call": json.dumps(call), "observation": "done"}
    turns = [{"from": role, "value": text} for role, text in [*sharegpt.items(), ("gpt", "assistant")]]
    assert build_example({"conversations": turns, "tools": json.dumps([BREW])}) == expected


@pytest.mark.parametrize("mixed_types", [None, "use_json"])
@pytest.mark.parametrize("flag", ["train_file", "dataset_name"])
def test_parquet_tool_calls_have_no_padding_arguments(job, tmp_path, mixed_types, flag):
    records = [build_tool_record(BREW, {"cups": 2}), build_tool_record(DIM, {"room": "hall"})]
    file = tiny.write_records(tmp_path / "rows.jsonl", records)
    (tmp_path / "set").mkdir()
    datasets.Dataset.from_list(records, on_mixed_types=mixed_types).to_parquet(tmp_path / "set" / "train.parquet")
    plain, stored = (
        job("roomy", train_file=file, validation_file=file),
        job("roomy", **{"train_file": None, flag: tmp_path / "set"}, validation_file=file),
    )
    assert stored.splits.train["input_ids"][:] == plain.splits.train["input_ids"][:]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (build_tool_record(BREW, {"cups": 2}) | {"tools": []}, "omits a tool call. Pass --chat_template plain"),
        ({"messages": MESSAGES[:3], "tools": [BREW]}, "omits the list of tools .*--ignore_columns"),
        (build_tool_record(BREW, "{broken"), "a JSON object as its arguments"),
        (
            {"messages": [MESSAGES[1] | {"content": [{"type": "image_url", "image_url": "a"}]}, MESSAGES[2]]},
            "type 'image_url'",
        ),
        ({"messages": [{"role": "user", "utterance": "a"}, MESSAGES[2]]}, r"no content, but the keys \['utterance'\]"),
        ({"messages": MESSAGES[1:3], "images": ["a.png"]}, "'images' would not be used"),
    ],
)
def test_content_that_would_be_lost_is_an_error(chat, record, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        chat(record)


def test_unused_message_keys_are_reported(chat, capsys):
    parts = [{"type": "text", "text": "a", "cache_control": "x"}]
    chat({"messages": [MESSAGES[1] | {"name": "Ann", "content": parts}, MESSAGES[2] | {"rating": 5}]})
    output = capsys.readouterr().out
    assert re.findall(r"Note: 1 record\(s\): the key '(\w+)'", output) == ["cache_control", "name", "rating"]


def test_template_that_modifies_a_reply_is_rejected(chat):
    with pytest.raises(UserError, match="truncates or modifies the reply 'Olá"):
        chat({"messages": MESSAGES}, LOOP % (TAGGED % "m.content.split('👋') | last") + GENERATION_PROMPT)


def test_greeting_and_zero_weight_reply_are_not_targets(chat):
    text, targets = chat({"messages": [MESSAGES[4], *MESSAGES[1:2], MESSAGES[2] | {"weight": 0}, *MESSAGES[5:]]})
    assert (targets, text.count("<|end|>")) == (["again<|end|>"], 5)


def test_no_token_crosses_the_end_of_the_prompt(chat, tmp_path):
    tokenizer = tiny.build_tokenizer()
    tokenizer.add_tokens([" again"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    template = LOOP % "{{ m.role }}: {{ m.content }}<|end|>" + PLAIN_GENERATION_PROMPT
    assert chat({"messages": MESSAGES[5:]}, template, tokenizer_name=tmp_path / "tokenizer")[1] == ["again<|end|>"]


def test_saved_adapter_prompts_and_stops_like_training(finetune, models, records_file, tmp_path):
    records = [{"prompt": f"q{index}", "completion": "k"} for index in range(20)]
    (tmp_path / "template.jinja").write_text("{{ mood }}" + TEMPLATES["tags"][0])
    template = {"chat": True, "chat_template": tmp_path / "template.jinja", "chat_template_kwargs": '{"mood": "calm"}'}
    finetune(train_file=records_file(records), **template, **tiny.TRAINING_FLAGS)
    model = load_kuramoto(tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out", config=model.config)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "q3"}], add_generation_prompt=True, return_tensors="pt"
    )
    by_peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(models / "llama"), tmp_path / "out")
    for loaded in model, by_peft, AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True):
        generated = tokenizer.decode(loaded.generate(**inputs, max_new_tokens=8, do_sample=False)[0])
        assert generated == "calm<s><|start|>user\nq3<|end|>\n<|start|>assistant\nk<|end|>"


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "text", "value": "Say assistant"}],
        [{"type": "text", "body": "Say assistant", "id": "7"}],
        [{"type": "text", "text": {"value": "Say assistant", "annotations": []}}],
        [{"type": "input_text", "text": ["Say", " ", "assistant"]}],
        [{"type": "text", "text": None, "value": "Say assistant"}],
        [{"text": "Say"}, {"text": " "}, {"value": "assistant"}],
        ["Say ", "assistant"],
        {"content_type": "text", "parts": ["Say assistant"]},
    ],
)
def test_text_under_any_key_of_a_text_part_is_read(chat, content):
    assert chat({"messages": [MESSAGES[1] | {"content": content}, MESSAGES[2]]}) == chat({"messages": MESSAGES[1:3]})


def test_text_under_two_keys_of_a_text_part_is_an_error(chat):
    content = [{"type": "text", "text": "Say", "body": "assistant"}]
    with pytest.raises(UserError, match="both 'text' and 'body'"):
        chat({"messages": [MESSAGES[1] | {"content": content}, MESSAGES[2]]})


def test_text_under_an_unknown_key_of_an_empty_message_is_an_error(chat):
    with pytest.raises(UserError, match=r"no content, but the keys \['utterance'\]"):
        chat({"messages": [MESSAGES[0], {"role": "user", "content": "", "utterance": "a"}, MESSAGES[2]]})


@pytest.mark.parametrize("name", ["chat.jsonl", "chat.csv"])
def test_bedrock_and_gemini_system_prompts_are_read(chat, name):
    expected, parts = chat({"messages": MESSAGES[:3]}), [[{"text": message["content"]}] for message in MESSAGES]
    bedrock = [{"role": "user", "content": parts[1]}, {"role": "assistant", "content": parts[2]}]
    gemini = [{"role": "user", "parts": parts[1]}, {"role": "model", "parts": parts[2]}]
    assert chat({"system": parts[0], "messages": bedrock}, name=name) == expected
    assert chat({"systemInstruction": {"role": "system", "parts": parts[0]}, "contents": gemini}, name=name) == expected


def test_system_prompt_that_is_json_stays_literal(chat):
    assert '{"text": "a", "tone": "b"}' in chat({"system": '{"text": "a", "tone": "b"}', "messages": MESSAGES[1:3]})[0]


def test_vision_language_model_trains_on_text_chats(finetune, predict, records_file, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = tiny.SIZES | {
        "vocab_size": tiny.VOCAB_SIZE,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "rope_parameters": rope,
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model(
        "qwen3_vl", text_config=text, vision_config=vision | {"deepstack_visual_indexes": [0]}
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    tiny.build_tokenizer().save_pretrained(tmp_path / "base")
    file = records_file([{"messages": MESSAGES[5:]}] * 4)
    results = finetune(model_name_or_path=tmp_path / "base", train_file=file, validation_file=file)
    assert results["eval_loss"] < results["base_eval_loss"]
    assert [type(prediction.value) for prediction in predict(file, "--max_new_tokens", 2)] == [str] * 4


def test_majority_of_empty_user_messages_requires_an_explicit_column(chat):
    record = {"messages": [MESSAGES[0], {"role": "user", "content": ""}, MESSAGES[2]]}
    with pytest.raises(UserError, match=r"1 of 1 conversations have an empty user message.*--messages_column"):
        chat(record)
    assert chat(record, messages_column="messages")[1] == ["assistant<|end|>"]
