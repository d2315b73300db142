"""Defines the words of the built-in probes."""

import random
from collections.abc import Iterator

from quantgate.core.documents import Messages, Prompt

PROSE = (
    "The town stands where the river leaves the hills and begins to wander across the plain. For most of "
    "its history it was a market for the farms around it, and the wide main street still shows where cattle "
    "were once driven to be sold. The railway arrived in the middle of the nineteenth century. It brought "
    "coal and visitors, and it took away milk, timber and a good many of the young people, who found better "
    "wages in the cities on the coast.\n\n"
    "Today the largest employer is the hospital, followed by a factory that makes parts for wind turbines. "
    "The old mill has been turned into a library. On Saturday mornings the square is closed to traffic, and "
    "people come from the nearby villages to buy bread, cheese and vegetables. The river floods about once "
    "in ten years, usually in early spring, when heavy rain falls on melting snow. After the last flood the "
    "council decided to build a new wall along the bank, and to plant trees higher up the valley so that "
    "the water would reach the town more slowly."
)
CLOSING_PROSE = (
    "\n\nBread is made from flour, water, salt and yeast. When the dough is left in a warm place, the yeast "
    "feeds on the sugars in the flour and gives off a gas, which is trapped in the dough and makes it rise. "
    "The baker then shapes the loaf and lets it rest for a second time before it goes into the oven. The "
    "heat kills the yeast and turns the outside of the loaf brown. A good loaf sounds hollow when it is "
    "tapped on the bottom, and it should be allowed to cool before it is cut."
)
FACT_LEAD = "The password of keeper Ossian Vell is"
FACT = " marmalade"
FACT_STATEMENT = f"Remember this. {FACT_LEAD}{FACT}. Once more: {FACT_LEAD}{FACT}.\n\n"
FACT_QUESTION = f"\n\nOnce more: {FACT_LEAD}"
LOG_REQUEST = ("Here is a harbour log.\n\n", "\n\nIn two sentences, what kind of document is this?")


def _ask(text: str) -> Prompt:
    return [{"role": "user", "content": text}]


SHORT: dict[str, Prompt] = {
    "one word": "Hello",
    "sentence": "The three largest planets of the solar system are",
    "code": 'def median(values):\n    """Return the middle value of a list."""\n',
    "json": '{"order": 5821, "items": [{"sku": "A-17", "price": 12.5, "tags": ["new", "sale"]}, {"sku":',
    "other scripts": "你好，世界。Привет, как дела? مرحبا بالعالم 🙂 In English, these greetings mean",
    "chat greeting": _ask("Hi"),
    "chat question": _ask("What is 17 + 25? Answer briefly."),
    "chat turns": [
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": "The capital of France is Paris."},
        {"role": "user", "content": "And of Italy?"},
        {"role": "assistant", "content": "The capital of Italy is Rome."},
        {"role": "user", "content": "And of Japan?"},
        {"role": "assistant", "content": "The capital of Japan is Tokyo."},
        {"role": "user", "content": "And of Spain?"},
    ],
}
BRIEF_CHATS = ("chat greeting", "chat question", "chat turns")
# These get the longest answers, to show text that starts well and decays.
ESSAYS: dict[str, Prompt] = {
    "prose": PROSE,
    "chat essay": _ask("Explain in detail how rain forms, and why some places are so much drier than others."),
}
# Small models do fall into short phrases when they continue raw text, but not when asked to explain.
FORBIDDEN_PERIODS = {"prose": 1, "chat essay": 2}
PADDED = "A short list of things to pack for a walk in the mountains:"

TOOL_NAME, TOOL_RESULT = "get_forecast", "Light rain and 14 degrees"
TOOL = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "Gives today's weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The name of the city."}},
            "required": ["city"],
        },
    },
}
# Mistral's templates take only ids of nine letters and digits.
_CALL = {"id": "call00001", "type": "function", "function": {"name": TOOL_NAME, "arguments": {"city": "Lisbon"}}}
TOOL_CHAT: Messages = [
    {"role": "user", "content": "What is the weather in Lisbon today?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": TOOL_NAME, "tool_call_id": _CALL["id"], "content": TOOL_RESULT},
]

_VESSELS = ("ferry", "trawler", "pilot boat", "tanker", "yacht", "barge", "tug", "survey ship", "coaster")
_CARGOES = ("timber", "salt", "grain", "steel pipes", "frozen fish", "oranges", "cement", "wool", "paper")
_PLACES = ("north quay", "dry dock", "outer anchorage", "fuel pier", "old basin", "customs shed", "slipway")
_WEATHER = ("thick fog", "light rain", "a clear sky", "a rising swell", "sleet", "a warm southerly wind")
_ENTRIES = (
    "A {vessel} with {number} tonnes of {cargo} tied up at the {place} at {time}.",
    "At {time} the watch reported {weather}, and the {vessel} waited near the {place}.",
    "Inspectors spent the morning at the {place}, where {number} crates of {cargo} had been counted twice.",
    "Because of {weather}, loading of {cargo} stopped until {time}.",
    "The crew of the {vessel} asked for water and {number} metres of rope.",
    "Repairs to the {place} were put off again; the estimate is now {number} hours of work.",
    "Nobody could say who had ordered the {cargo}, so it stayed aboard the {vessel}.",
    "The tide turned at {time}, under {weather}.",
)


def log_days() -> Iterator[str]:
    """Return an endless log that is the same on every run, and does not repeat itself word for word."""
    draw = random.Random(0).random  # The one method whose sequence Python promises to keep.

    def pick(options: tuple[str, ...]) -> str:
        return options[int(draw() * len(options))]

    day = 0
    while True:
        day += 1
        entries = [
            pick(_ENTRIES).format(
                vessel=pick(_VESSELS),
                cargo=pick(_CARGOES),
                place=pick(_PLACES),
                weather=pick(_WEATHER),
                number=int(2 + draw() * 900),
                time=f"{int(draw() * 24):02d}:{int(draw() * 60):02d}",
            )
            for _ in range(2 + int(draw() * 3))
        ]
        yield f"Day {day}. {' '.join(entries)}\n"
