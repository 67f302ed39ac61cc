"""Which answer belongs to which picture, and which answers are captions."""

import json

import pytest
from data_builders import captions, opened, parquet, picture, write

from osic_jax.errors import OsicError
from osic_jax.workflows.results import read_results

DOG, CAT = "A dog runs.", "A cat sleeps."
BOTH = {"a.jpg": [DOG], "b.jpg": [CAT]}


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def each(row):
    return lines(row(name, texts[0]) for name, texts in BOTH.items())


def parts(*pairs):
    return [{"type": kind, "value": value} for kind, value in pairs]


TWO_PICTURES = {
    "tags": {"images": list(BOTH), "messages": turns("<image>Describe it.", DOG, "And this?<image>", CAT)},
    "an unknown column": {"pics": list(BOTH), "messages": turns("<image>", DOG, "<image>", CAT)},
    "a follow-up between": {"image": list(BOTH), "messages": turns("<image>", DOG, "Why?", "For fun.", "<image>", CAT)},
    "a greeting first": {"images": list(BOTH), "messages": turns("Hello", "Hi there.", "<image>", DOG, "<image>", CAT)},
    "bare parts": {"images": list(BOTH), "messages": turns([{"type": "image"}], DOG, [{"type": "image"}], CAT)},
    "named parts": {"messages": turns([{"image": "file://a.jpg"}], DOG, [{"type": "image", "url": "b.jpg"}], CAT)},
    "inline names": {"id": "chat", "conversations": turns("<img>a.jpg</img>", DOG, "<img>b.jpg</img>", CAT)},
    "a column, then a name": {"image": "a.jpg", "messages": turns("<image>", DOG, "<img>b.jpg</img>", CAT)},
    "two columns": {"images": list(BOTH), "prompt": turns("<image>", DOG, "<image>"), "completion": turns("", CAT)[1:]},
}


@pytest.mark.parametrize("layout", TWO_PICTURES)
def test_each_picture_gets_the_answer_of_its_own_turn(tmp_path, layout):
    assert captions(write(tmp_path, {"c.json": [TWO_PICTURES[layout]]}, BOTH)) == BOTH


def test_pictures_inside_parquet_get_their_own_answers(tmp_path):
    images = [{"bytes": picture(name), "path": None} for name in BOTH]
    write(tmp_path, {"a.parquet": parquet({"images": [images], "messages": [TWO_PICTURES["tags"]["messages"]]})})
    read = {record.image.read(): list(record.captions) for record in opened(tmp_path).records}
    assert read == {picture(name): texts for name, texts in BOTH.items()}


@pytest.mark.parametrize("first", ["Describe it.", "<image>Describe it."])
def test_pictures_that_no_tag_places_are_reported(tmp_path, first):
    rows = [
        {"images": list(BOTH), "messages": turns(first, DOG, "And the other.", CAT)},
        {"images": ["c.jpg", "d.jpg"], "messages": turns("<image><image>", "Both lungs are clear.", "Sure?", "Yes.")},
    ]
    write(tmp_path, {"c.jsonl": lines(rows)})
    assert captions(tmp_path) == {"c.jpg": ["Both lungs are clear."], "d.jpg": ["Both lungs are clear."]}
    assert "c.jsonl:1" in opened(tmp_path).problems[0].where


ONE_PICTURE = {
    "TRL": lambda n, t: {"images": [n], "prompt": turns("Describe it."), "completion": turns("", t)[1:]},
    "a plain prompt": lambda n, t: {"images": [n], "prompt": "Describe it.", "completion": turns("", t)[1:]},
    "a plain completion": lambda n, t: {"images": [n], "prompt": turns("Describe it."), "completion": t},
    "preferences": lambda n, t: {"images": [n], "chosen": turns("Go on.", t), "rejected": turns("Go on.", "A blur.")},
    "values": lambda n, t: {"messages": turns(parts(("image_url", n), ("text", "Go on.")), parts(("text", t)))},
    "an answer beside the turns": lambda n, t: {"images": [n], "messages": turns("<image>"), "response": t},
}


@pytest.mark.parametrize("layout", ONE_PICTURE)
def test_layouts_of_trainers(tmp_path, layout):
    assert captions(write(tmp_path, {"c.jsonl": each(ONE_PICTURE[layout])}, BOTH)) == BOTH
    assert opened(tmp_path).problems == []


@pytest.mark.parametrize("column", ["completion", "chat"])
def test_a_column_of_turns_may_be_named(tmp_path, column):
    write(tmp_path, {"c.jsonl": each(lambda n, t: {"image": n, column: turns("Describe it.", t)})})
    assert captions(tmp_path / "c.jsonl", caption_column=column) == BOTH
    with pytest.raises(OsicError, match="no column 'role'"):
        opened(tmp_path / "c.jsonl", caption_column="role")


TASKS = [
    ("a.jpg", "What colour is the dog?", "The dog is brown."),
    ("a.jpg", "Write a caption.", DOG),
    ("b.jpg", "What does this show?", CAT),
    ("c.jpg", "Is it raining? Be brief.", "No."),
]


@pytest.mark.parametrize(
    "files",
    [
        {"c.jsonl": lines({"image": name, "messages": turns(f"<image>{asked}", said)} for name, asked, said in TASKS)},
        {"c.csv": "image,question,response\n" + "\n".join(map(",".join, TASKS))},
    ],
    ids=["conversations", "table"],
)
def test_answers_to_questions_are_no_captions(tmp_path, files):
    assert captions(write(tmp_path, files)) == BOTH
    dataset = opened(tmp_path)
    assert dataset.problems[0].what.endswith("caption_column=response keeps them): 2")
    assert any("prompts differ" in note for note in dataset.notes)
    assert sum(map(len, captions(tmp_path, caption_column="response").values())) == 4


@pytest.mark.parametrize(
    "answer",
    [
        f"<think>\nIt has fur.\n</think>\n\n{DOG}",
        f"It has fur.</think>{DOG}",
        f"<thinking>It has fur.</thinking> <answer>{DOG}</answer>",
        parts(("reasoning", "It has fur."), ("text", DOG)),
    ],
)
def test_reasoning_is_removed(tmp_path, answer):
    answers = {"a.jpg": answer, "b.jpg": "<think>It has fur, and"}
    write(tmp_path, {"c.json": [{"image": name, "messages": turns("<image>", said)} for name, said in answers.items()]})
    assert captions(tmp_path) == {"a.jpg": [DOG]}
    assert any(problem.what.endswith("reasoning, which is removed: 2") for problem in opened(tmp_path).problems)


TRUTH = "What a person wrote."
RESULTS = {
    "ms-swift": lambda n, t: {"response": t, "labels": TRUTH, "messages": turns("<image>"), "images": [{"path": n}]},
    "the reference in the turns": lambda n, t: {"response": t, "messages": turns("<image>", TRUTH), "image": n},
    "lmms-eval": lambda n, t: (
        {"doc_id": 0, "target": TRUTH, "filtered_resps": [t]}
        | {metric: {"answer": [TRUTH], "pred": t, "image_id": n} for metric in ("CIDEr", "ROUGE_L")}
    ),
    "LLaMA-Factory": lambda n, t: {"image": n, "prompt": "Describe it.", "predict": t, "label": TRUTH},
}


@pytest.mark.parametrize("layout", RESULTS)
def test_results_of_trainers(tmp_path, layout):
    write(tmp_path, {"r.jsonl": each(RESULTS[layout])})
    assert read_results(tmp_path / "r.jsonl") == [("a.jpg", DOG), ("b.jpg", CAT)]


@pytest.mark.parametrize(
    ("row", "missing"),
    [
        (lambda n, t: {"prompt": "Describe it.", "predict": t, "label": TRUTH}, "image column"),
        (lambda n, t: {"question_id": 7, "prompt": "Describe it.", "text": t}, "image column"),
        (lambda n, t: {"image": n, "messages": turns("<image>"), "labels": TRUTH}, "caption column"),
    ],
)
def test_results_without_images_or_answers_are_refused(tmp_path, row, missing):
    with pytest.raises(OsicError, match=missing):
        read_results(write(tmp_path, {"r.jsonl": each(row)}) / "r.jsonl")
