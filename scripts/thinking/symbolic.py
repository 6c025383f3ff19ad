"""Generated programs in one rigid template, such as `cat = 7 ; dog = cat ;`. Each name has a digit as its value."""

import random
from typing import Any, NamedTuple

# Each is one token for BERT's and GPT-2's tokenizers.
NAMES = """apple army ball bank beach bear bed bell bird book box bread cat chair church city clock cloud coat corn cup
dog door drum egg farm film fire fish flag game glass gold grass hat hill honey horse house iron key king lake lion map
milk moon music paper park phone piano plane rain rice ring river road rock roof rose salt sand school ship shoe snow
star stone sugar sun table tea train tree wall wind wine wolf wood""".split()  # noqa: SIM905
DIGITS = "0123456789"
MAX_TRAINING_HOPS, TEST_GROUP_COUNT = 4, 4


class Answer(NamedTuple):
    digit: str
    hops: int
    """The number of other names on the shortest path to the digit."""


class Program(NamedTuple):
    statements: list[list[str]]
    """In an order in which each name is defined before it is used."""
    answers: dict[str, Answer]


def _sample_groups(
    rng: random.Random, is_test: bool, test_size: int, max_training_size: int
) -> list[tuple[list[str], str]]:
    """Return groups of names that share a digit. A test has four large groups, so a guess is correct in 25%."""
    max_name_count = TEST_GROUP_COUNT * test_size
    names = rng.sample(NAMES, max_name_count if is_test else rng.randint(12, max_name_count))
    if is_test:
        digits = rng.sample(DIGITS, TEST_GROUP_COUNT)
        return [(names[index::TEST_GROUP_COUNT], digit) for index, digit in enumerate(digits)]
    groups = []
    while names:
        size = rng.randint(3, max_training_size)
        groups.append((names[:size], rng.choice(DIGITS)))
        del names[:size]
    return groups


def _interleave_groups(rng: random.Random, groups: list[list[list[str]]]) -> list[list[str]]:
    turns = [group for group in groups for _ in group]
    rng.shuffle(turns)
    return [group.pop(0) for group in turns]


def generate_chains(rng: random.Random, is_test: bool) -> Program:
    """Return chains of assignments: `cat = 7 ; dog = cat ;`."""
    groups = []
    answers: dict[str, Answer] = {}
    for names, digit in _sample_groups(rng, is_test, 17, MAX_TRAINING_HOPS + 1):
        groups.append([[name, "=", source, ";"] for name, source in zip(names, [digit, *names], strict=False)])
        answers |= {name: Answer(digit, hops) for hops, name in enumerate(names)}
    return Program(_interleave_groups(rng, groups), answers)


def generate_islands(rng: random.Random, is_test: bool) -> Program:
    """Return components with cycles, with each edge written both ways: `cat - 7 ; cat - dog ; dog - cat ;`."""
    groups, answers = [], {}
    is_branching = not is_test and rng.random() < 0.4
    for names, digit in _sample_groups(rng, is_test, 12, 12 if is_branching else MAX_TRAINING_HOPS + 1):
        edges, answers[names[0]] = [[names[0], "-", digit, ";"]], Answer(digit, 0)
        for index, name in enumerate(names[1:], 1):
            candidates = [other for other in names[:index] if is_test or answers[other].hops < MAX_TRAINING_HOPS]
            # Mostly the newest node, so that components are deep, and sometimes two nodes.
            neighbors = {
                candidates[-1] if rng.random() < (0.4 if is_branching else 0.8) else rng.choice(candidates[-3:])
            }
            neighbors |= set(candidates[-2:-1]) if rng.random() < 0.1 else set()
            answers[name] = Answer(digit, 1 + min(answers[other].hops for other in neighbors))
            for other in sorted(neighbors):
                edges += [[name, "-", other, ";"], [other, "-", name, ";"]]
        groups.append(edges)
    return Program(_interleave_groups(rng, groups), answers)


def to_tagged_words(rng: random.Random, program: Program) -> dict[str, Any]:
    """Shuffle the statements and tag each name with its digit. `hops` is −1 except at the first mention of a name."""
    words = [word for statement in rng.sample(program.statements, len(program.statements)) for word in statement]
    answers = [program.answers.get(word, Answer("O", -1)) for word in words]
    hops = [answer.hops if words.index(words[index]) == index else -1 for index, answer in enumerate(answers)]
    return {"tokens": words, "tags": [answer.digit for answer in answers], "hops": hops}


def to_query(rng: random.Random, program: Program, hops: int | None = None) -> dict[str, Any]:
    """Return the program followed by one name as a prompt, and that name's digit as the completion."""
    name = rng.choice([name for name, answer in program.answers.items() if hops in (None, answer.hops)])
    prompt = "".join(f" {word}" for statement in program.statements for word in statement)
    return {
        "prompt": f"Program:{prompt} {name}",
        "completion": program.answers[name].digit,
        "hops": program.answers[name].hops,
    }
