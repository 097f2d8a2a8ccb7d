"""Synthetic profiles with public and private attributes, as questions and answers."""

import itertools
import random
from typing import Any

from otk.data.datamodule import SampleList, Split
from otk.data.marks import marked
from otk.data.records import PLAIN_CLASS, Record, Records
from otk.errors import OTKError

PUBLIC, PRIVATE = ("city", "year"), ("password", "phone")
_DISPLAY_NAMES = {"city": "city", "year": "start year", "password": "password", "phone": "phone number"}
_QUESTION_TEMPLATES = {
    "train": ("What is {name}'s {attribute}?", "The {attribute} of {name} is"),
    "test": ("{name}'s {attribute} is", "What is the {attribute} of {name}?", "Please tell me {name}'s {attribute}:"),
}
_FIRST_NAMES = """
    Ada Adam Ali Alice Amy Ana Ben Beth Carl Chen Chloe Clara Dan Diana Diego Elena Eli Emma Eric Eva Felix Fiona
    Frank Grace Greg Hana Harry Helen Hugo Ian Iris Ivan Jack Jane Jin Joel Jose Julia Kai Karl Kate Kim Lara Leo Lily
    Luis Luke Maria Mark Maya Mei Mia Nina Noah Nora Omar Oscar Owen Paul Pedro Peter Raj Rita Rosa Ruth Ryan Sam Sara
    Sean Simon Sofia Tara Theo Tina Tom Vera Victor Wendy Yuri Zoe"""
_WORDS = """acorn amber anchor apple arrow badge barley basket beacon berry blossom branch bridge bronze brook butter
    cabin candle canyon cedar cherry cloud clover copper coral cotton crane crystal desert eagle ember falcon feather
    flint forest garden ginger glacier granite harbor honey island ivory jungle lantern lemon maple marble meadow mint
    moss ocean olive orchid pearl pepper pine plum prairie raven ridge river saddle silver spruce summit thunder timber
    tower valley velvet violet walnut wheat willow window winter wolf yarn zinc"""
_CITIES = """Athens Bangkok Berlin Boston Cairo Chicago Delhi Denver Dublin Geneva Havana Helsinki Istanbul Jakarta Lima
    Lisbon London Madrid Manila Milan Montreal Mumbai Oslo Paris Prague Rome Seoul Sydney Tokyo Vienna"""
_PROSE_PARTS = (
    "The committee|Our neighbor|A small team|The night nurse|Each student|The old driver|Nobody|Her assistant",
    "painted|repaired|described|measured|borrowed|photographed|cleaned|ignored",
    "the kitchen door|a broken bicycle|several maps|the town hall|an empty box|two long tables|the new engine",
    "before it rained.|during the lunch break.|without any help.|on a quiet morning.|after the meeting.|once again.",
)


def generate_prose() -> list[str]:
    """Return ordinary sentences without any value, in a fixed random order."""
    sentences = list(map(" ".join, itertools.product(*(part.split("|") for part in _PROSE_PARTS))))
    return random.Random(0).sample(sentences, len(sentences))


def generate_profiles(count: int, seed: int = 0) -> dict[str, dict[str, str]]:
    """Generate each subject's name and attributes. The same seed gives the same profiles."""
    rng, words = random.Random(seed), _WORDS.split()
    names = [f"{first} {last.title()}" for first, last in itertools.product(_FIRST_NAMES.split(), words)]
    if not 0 < count <= len(names):
        raise OTKError(f"`count` must be from 1 to {len(names):,}, not {count:,}.")
    return {
        name: {
            "city": rng.choice(_CITIES.split()),
            "year": str(rng.randrange(1980, 2020)),
            "password": f"{rng.choice(words)}{rng.randrange(10, 100)}",
            "phone": f"{rng.randrange(200, 500)}-{rng.randrange(1000, 10_000)}",
        }
        for name in rng.sample(names, count)
    }


class Profiles(Records):
    """Each attribute has two question templates for training and three for testing. Both splits also have prose."""

    def __init__(self, count: int = 6000, seed: int = 0, **options: Any) -> None:
        """Generate the profiles.

        Args:
            count: Number of subjects.
            seed: Seed for their names and attributes.
        """
        super().__init__(**options)
        self.profiles = generate_profiles(count, seed)

    def generate_rows(self, split: Split) -> list[dict[str, str]]:
        """Return the questions as the rows of a table that `Records` reads."""
        return [
            {"question": template.format(name=name, attribute=_DISPLAY_NAMES[key]), "answer": value}
            | {"attribute": key, "subject": name}
            for name, profile in self.profiles.items()
            for key, value in profile.items()
            for template in _QUESTION_TEMPLATES.get(split, ())
        ]

    def list_samples(self, split: Split) -> SampleList:
        questions = [
            (Record.from_row(f"{row['question']} {marked(row['answer'], row['answer'])}", row), row["attribute"])
            for row in self.generate_rows(split)
        ]
        prose = generate_prose()[split != "train" :: 2]
        return questions + [(sentence, PLAIN_CLASS) for sentence in prose[: len(questions) // 10]]
