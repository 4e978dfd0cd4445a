"""Made-up prompts, documents and game states. The same seed gives the same text.

Each prompt opens with a random number, so that no cache has seen it. The rest is plain English:
after random words a greedy model repeats itself, which would flatter speculative decoding.
"""

import math
from importlib import resources
from random import Random

_QUALITIES = ("young", "retired", "curious", "stubborn", "famous", "nervous", "cheerful", "tired")
_PEOPLE = (
    *("sailor", "baker", "engineer", "teacher", "painter", "farmer", "doctor", "pilot"),
    *("gardener", "student", "merchant", "musician", "judge", "tailor", "miner", "librarian"),
)
_DEEDS = (
    *("found", "repaired", "sold", "lost", "painted", "borrowed", "hid", "measured"),
    *("carried", "inherited", "studied", "dropped", "cleaned", "ordered", "guarded", "built"),
)
_THINGS = (
    *("a wooden boat", "an old map", "a silver clock", "two heavy books", "a broken radio"),
    *("some rare seeds", "a glass lamp", "three blue kites", "an iron key", "a red bicycle"),
    *("a small telescope", "several letters", "a copper kettle", "an empty chest", "a violin"),
)
_PLACES = (
    *("near the harbour", "behind the station", "in the forest", "at the market", "on an island"),
    *("under a bridge", "beside the lake", "inside the castle", "outside town", "up north"),
)
_TIMES = (
    *("last winter", "before dawn", "on Monday", "during a storm", "after lunch", "years ago"),
    *("at midnight", "in early spring", "one evening", "this morning"),
)


def tag(rng: Random) -> str:
    return str(rng.randrange(10_000, 100_000))


def sentence(rng: Random) -> str:
    parts = (_QUALITIES, _PEOPLE, _DEEDS, _THINGS, _PLACES, _TIMES)
    return f"The {' '.join(rng.choice(part) for part in parts)}."


def passage(rng: Random, sentences: int) -> str:
    return " ".join(sentence(rng) for _ in range(sentences))


def question(rng: Random) -> str:
    return f"{sentence(rng)} Tell the whole story."


def opening(rng: Random) -> str:
    """A text for a model without a chat template to continue."""
    return f"{tag(rng)}. {sentence(rng)} What happened next was"


def search(rng: Random, documents: int) -> tuple[str, list[str]]:
    """A query, and documents of mixed lengths: about 80 tokens a pair."""
    query = f"Who {rng.choice(_DEEDS)} {rng.choice(_THINGS)} {rng.choice(_PLACES)}?"
    return query, [passage(rng, rng.randint(2, 9)) for _ in range(documents)]


def game_state(rng: Random) -> str:
    angle = rng.uniform(-180, 180)
    return (
        f"AngleToEnemy={angle:.2f}, AngleToEnemyScore={math.cos(math.radians(angle)):.2f}, "
        f"DistanceToEnemyScore={rng.random():.2f}, NearBorderArenaScore={rng.random():.2f}, "
        f"FacingToArena={rng.uniform(-1, 1):.2f}."
    )


def recording() -> bytes:
    """Seven seconds of Sense and Sensibility, from a LibriVox reading in the public domain."""
    return (resources.files(__package__) / "speech.ogg").read_bytes()
