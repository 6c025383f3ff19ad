"""Generated English stories about who reports to whom. The answer is a known number of facts away from the question."""

import random
from functools import cache
from itertools import pairwise, product
from typing import Any, NamedTuple

DEPARTMENTS = "Sales", "Finance", "Legal", "Marketing", "Engineering", "Support", "Research", "Security"
CHAIN_COUNT = 3
MAX_TRAINING_HOPS = 4
# Keeps a story of 16 hops within the 512 positions of a BERT model.
MAX_DISTRACTOR_HOPS = 8


class Vocabulary(NamedTuple):
    first_names: str
    last_names: str
    link_templates: tuple[str, ...]
    root_templates: tuple[str, ...]


SEEN = Vocabulary(
    """Aaron Abigail Ahmed Amara Andrea Anton Bianca Boris Brian Camille Chloe Connor Dalia Daniel Dmitri Edith Elena
    Farid Felix Gemma Gordon Hannah Hiro Imani Isaac Jasmine Jorge Keiko Kwame Leila Lucas Martha Mateo Nadia Nikolai
    Omar Priya Quentin Rosa Rupert Sanjay Sofia Thomas Ursula Vera Walter Xavier Yusuf Zoe Zoltan""",
    """Abbott Adeyemi Baker Bergstrom Chen Costa Dalton Eriksen Fischer Gupta Hughes Ito Jensen Khan Lopez Moreau Novak
    Oliveira Park Quinn Romano Sato Turner Usman Vargas Wagner Yilmaz Zhang Petrakis Lindqvist""",
    (
        "{person} reports to {manager}.",
        "{manager} manages {person}.",
        "{person} works under {manager}.",
        "{manager} is the supervisor of {person}.",
        "{person} is on the team of {manager}.",
        "{manager} hired {person} last year.",
        "The manager of {person} is {manager}.",
    ),
    (
        "{person} leads {department}.",
        "{person} is the head of {department}.",
        "The {department} department is run by {person}.",
    ),
)
UNSEEN = Vocabulary(
    """Adrian Beatrice Carlos Deborah Emeka Frances Gustav Heidi Ingrid Jamal Katrina Lionel Miriam Nelson Olga Pablo
    Rahul Simone Tariq Valerie Wesley Yvonne Zainab Marcus Naomi""",
    """Alvarez Brennan Castillo Douglas Evans Ferrari Goldberg Hassan Ibrahim Kaplan Larsen Mwangi Nakamura Ortiz Popov
    Reyes Singh Thornton Wu Zielinski""",
    (
        "{person} answers directly to {manager}.",
        "{manager} oversees the work of {person}.",
        "In March, {person} became an assistant to {manager}.",
        "{manager} is responsible for {person}.",
    ),
    ("{person} is in charge of {department}.", "Our {department} division is directed by {person}."),
)
# Unlike UNSEEN, this was not used to design the calibration.
HELD_OUT = Vocabulary(
    """Agnes Bruno Clara Desmond Eleanor Fernando Greta Hamid Irene Julian Kirsten Lorenzo Monica Neil Oksana Patrick
    Ravi Stella Trevor Uma Victor Wanda Yasmin Arjun Bridget""",
    """Armstrong Bauer Campbell Delgado Ellison Fraser Greenberg Horvath Iyer Jacobs Kim Lambert Murphy Nowak Okafor
    Patel Richter Santos Tanaka Vogel""",
    (
        "{person} was assigned to {manager}.",
        "{manager} trains and coaches {person}.",
        "These days {person} gets instructions from {manager}.",
        "{manager} approves the holidays of {person}.",
    ),
    ("{person} founded our {department} group.", "{department} belongs to {person}."),
)


@cache
def _list_full_names(vocabulary: Vocabulary) -> list[str]:
    return list(map(" ".join, product(vocabulary.first_names.split(), vocabulary.last_names.split())))


def generate_story(
    rng: random.Random, hops: int | None = None, vocabulary: Vocabulary = SEEN, *, ordered: bool = False
) -> dict[str, Any]:
    """Return a story with three reporting chains, and a question about one person's department.

    People may share a first name or a last name. With `hops=None`, it is a training story of at most 4 hops. With
    `ordered=True`, each person's own fact comes before the facts that name that person as a manager.
    """
    if hops is None:
        lengths = [rng.randint(1, MAX_TRAINING_HOPS) for _ in range(CHAIN_COUNT)]
        hops = max(rng.randint(1, lengths[0]), rng.randint(1, lengths[0]))
    else:
        lengths = [hops] + [min(hops, MAX_DISTRACTOR_HOPS)] * (CHAIN_COUNT - 1)
    names = iter(rng.sample(_list_full_names(vocabulary), sum(lengths)))
    chains = [[next(names) for _ in range(length)] for length in lengths]
    departments = rng.sample(DEPARTMENTS, CHAIN_COUNT)
    facts = [
        [rng.choice(vocabulary.root_templates).format(person=chain[0], department=department)]
        + [
            rng.choice(vocabulary.link_templates).format(person=person, manager=manager)
            for manager, person in pairwise(chain)
        ]
        for chain, department in zip(chains, departments, strict=True)
    ]
    turns = rng.sample(range(CHAIN_COUNT), sum(lengths), counts=lengths)
    sentences = [facts[turn].pop(0) for turn in turns]
    if not ordered:
        rng.shuffle(sentences)
    question = f"Which department does {chains[0][hops - 1]} work in?"
    return {"question": question, "story": " ".join(sentences), "label": departments[0], "hops": hops}


def to_prompt_and_completion(story: dict[str, Any]) -> dict[str, Any]:
    prompt = f"Facts: {story['story']} {story['question']}"
    return {"prompt": prompt, "completion": story["label"], "hops": story["hops"]}
