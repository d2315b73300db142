"""Task files for lm-evaluation-harness, about text that the tiny model was trained on."""

import json

import yaml

from quantgate.validate.probe_text import PROSE

WORDS = PROSE.split()


def documents(count=40):
    """Each asks for the word that follows some of the text. Every fourth has a wrong label."""
    for number in range(count):
        end = 12 + 3 * number
        choices = [WORDS[end], "kumquat", "a swell of"]
        label = int(number % 4 == 3)
        yield {"lead": " ".join(WORDS[:end]), "choices": choices, "label": label, "word": f" {choices[label]}"}


def write_task(folder, kind):
    (data := folder / "words.jsonl").write_text("".join(json.dumps(document) + "\n" for document in documents()))
    task = {"task": f"next_word_{kind}", "dataset_path": "json", "test_split": "test", "doc_to_text": "{{lead}}"}
    task["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    if kind == "choice":
        task |= {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
        task["metric_list"] = [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}]
    else:
        task |= {"output_type": "generate_until", "doc_to_target": "{{word | trim}}"}
        task["generation_kwargs"] = {"until": [".", ","], "max_gen_toks": 8}
        task["filter_list"] = [
            {"name": "first", "filter": [{"function": "regex", "regex_pattern": r"(\w+)"}, {"function": "take_first"}]}
        ]
        task["metric_list"] = [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}]
    (path := folder / f"{kind}.yaml").write_text(yaml.safe_dump(task))
    return path
