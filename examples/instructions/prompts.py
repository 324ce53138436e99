"""The task's prompts. Each is a request, such as "Write a poem about tides.", and up to three constraints."""

import random
import re
from dataclasses import asdict

from constraints import KEPT_OUT, KINDS, TRAINED, Constraint, obeys, words

# After a warm start on definitions alone, a model answers every request with a definition. So the forms vary.
# In each, "_" stands for the topic, and "(a|b)" for a random one of a and b.
FORMS = """Write a (poem|short poem|song|limerick|rap) about _.
(Write|Tell me|Make up) a (story|short story|funny story|bedtime story) about _.
(Write|Draft) (a blog post|an article|an essay|a report|a summary) (about|on) _.
(Write|Draft|Can you write) (an email|a letter|a note) to (my boss|a friend|my aunt|a customer) about _.
(Write|Create|Come up with) (an advertisement|a pitch|a product description|a proposal) for _.
(Write|Compose|I need) (a tweet|a speech|a news report|a review|a diary entry) about _.
(Explain|Describe|Tell me about|Summarize what you know about) _.
(Explain|Describe) _ (to a child|to a beginner|like a pirate|in a formal tone|as an expert would).
What (should I know|is interesting|do people get wrong|is so special) about _?
What are the (pros and cons|benefits|risks|main features) of _?
Why (do people care about|should anyone study|would someone write about) _?
(Can|Could) you (give me|share) (some advice|a few facts|your thoughts) (on|about) _?
How would you (describe|introduce|teach a class on) _?
(Rewrite|Expand|Improve) this sentence: "(I read about|We talked about|Nobody told me about) _."
(I am curious about|My class is studying|We had an argument about) _. \
    (What can you tell me?|Help me understand it.)""".splitlines()
SETTINGS = """I am a teacher at a small school.|My sister asked me for help with this.|I have a meeting tomorrow.
|This is for our club's newsletter.|You are a friendly expert.|I work for a local radio station.|I am new to this.
|We are planning an event for next month, and many families will come.|My readers are students who get bored quickly."""
TOPICS = """ocean tides, the Roman Empire, a lost dog named Biscuit, electric cars, baking sourdough bread, black holes,
a summer trip to Portugal, learning the violin, honey bees, the French Revolution, a robot that loves gardening,
saving money for a house, volcanoes in Iceland, a chess tournament, the printing press, working from home,
a coffee shop for night workers, coral reefs, training for a marathon, the pyramids of Egypt, a haunted lighthouse,
solar panels, the Python programming language, a dragon who fears heights, recycling plastic, jazz music,
the human immune system, a waterproof backpack, Marie Curie, growing tomatoes, a snowstorm in Chicago,
online privacy, the Amazon rainforest, a retirement party, quantum computers, adopting a cat, the moon landing,
a bicycle repair shop, Greek mythology, getting enough sleep, a missed train, street food in Bangkok, inflation,
emperor penguins, a wedding on a beach, the Silk Road, a job interview, wind turbines, William Shakespeare,
a smart alarm clock, camping in the mountains, earthquakes, a noisy neighbor, the stock market, origami,
a detective in Paris, vaccines, the rules of basketball, a library on wheels, photosynthesis, moving to Canada,
a birthday surprise, the Industrial Revolution, yoga for beginners, a pirate's treasure map, artificial intelligence,
green tea, the Sahara desert, a broken washing machine, Leonardo da Vinci, video games, a farmers market, glaciers,
a career in nursing, the planet Mars, a talking parrot, public transport, chocolate cake, the Vikings, meditation,
a software startup, migrating birds, a rainy day in London, learning Spanish, dinosaurs, a school science fair,
nuclear power, an old wooden sailboat, the history of cinema, vegetarian cooking, a wizard's apprentice, democracy,
running shoes, the Great Wall of China, a first day at college, thunderstorms, a family reunion, social media,
wolves in Yellowstone, a pizza delivery driver, Isaac Newton, buying a used car, the northern lights, a pottery class,
climate change, an astronaut who misses home, the Olympic Games, a budget hotel in Rome, bacteria, wildlife photography,
a charity concert, Abraham Lincoln, a phone with a cracked screen, deep sea fishing, time travel, a museum of toys,
the Panama Canal, healthy breakfasts, a squirrel who steals socks, cloud storage, a ski resort in Austria, gravity,
a promotion at work, ancient Chinese medicine, a treehouse, electric guitars, a flooded basement, Nelson Mandela,
a subscription box for snacks, elephants, the Cold War, a grandmother's recipe, home insurance, a desert island,
the game of tennis, a castle in Scotland, organic farming, an apology to a colleague, magnets, a night market,
Mount Everest, a lonely snowman, credit cards, the invention of radio, a hiking club, sharks, modern architecture"""
# The words that a constraint may ask for or forbid, and the phrases that it may ask a response to end with.
WORDS = """important people world time life great help beautiful journey together simple bright future friend change
water light dream history special happy nature energy careful amazing unique experience adventure good home heart
power learn story family secret morning quiet strong golden wonder balance courage modern surprise gentle""".split()
ENDINGS = """Thanks for reading.|That is all for now.|What do you think?|Let me know how it goes.|See you soon!|The end.
|I hope this helps.|Does that make sense?|Have a fine day.|Never forget _.|It all comes down to _.|Here's to _!
|Would you like to hear more?|So much for _.|Think about it tonight.|Who could ask for more?|Good luck!
|Peace be with you.|Shall I go on?|And the rest is history.|Take care, my friend.|Now you know about _.
|Call me if you need anything."""

ALL_TOPICS = [topic.strip() for topic in TOPICS.split(",")]
TEST_TOPICS = ALL_TOPICS[::5]  # No demonstration and no training prompt is about these.
TRAIN_TOPICS = [topic for topic in ALL_TOPICS if topic not in TEST_TOPICS]


def vary(template: str) -> str:
    """Replace each "(a|b|c)" with one of its alternatives, from the innermost outwards."""
    while "(" in template:
        template = re.sub(r"\(([^()]*)\)", lambda found: random.choice(found[1].split("|")), template)
    return re.sub(" +", " ", template).strip()


def make_request(topics: list[str]) -> dict:
    topic = random.choice(topics)
    request = vary(random.choice(FORMS)).replace("_", topic)
    if random.random() < 0.25:
        request = f"{random.choice(SETTINGS.split('|')).strip()} {request}"
    return {"request": request, "topic": topic}


def pick_kinds(names: list[str], count: int) -> list[str]:
    """Draw kinds of constraint that do not clash."""
    while True:
        picked = random.sample(names, count)
        claims = [claim for name in picked for claim in KINDS[name].claims.split()]
        if len(claims) == len(set(claims)):
            return picked


def make_constraint(name: str, request: dict, candidates: list[str]) -> Constraint:
    """Fill in a kind's number, its phrase, and two words from among the candidates."""
    n = random.choice(KINDS[name].counts)
    phrases = {"sections": vary("(Section|SECTION|Part|Chapter|PARAGRAPH)"), "postscript": "P." * n + "S."}
    ending = random.choice(ENDINGS.split("|")).strip().replace("_", request["topic"])
    word, other = random.sample(candidates, 2)
    return Constraint(name, n, word, other, phrases.get(name, ending), **request)


def make_constraints(names: list[str], request: dict, candidates: list[str]) -> list[Constraint]:
    """Make one constraint of each kind. No word is both asked for and forbidden."""
    forbidden = random.sample([word for word in WORDS if word not in request["request"].lower()], 2)
    allowed = sorted(set(candidates) - set(forbidden))
    return [make_constraint(name, request, forbidden if name == "forbidden_words" else allowed) for name in names]


def write_prompt(request: dict, constraints: list[Constraint]) -> str:
    """Put the constraints into words, after the request or sometimes before it."""
    prompt = request["request"]
    is_repeated = any(constraint.kind == "repeat_request" for constraint in constraints)
    for constraint in constraints:
        wording = vary(random.choice(KINDS[constraint.kind].wordings.splitlines())).replace(r"\n", "\n")
        wording = wording.format(it=vary("(response|response|answer|reply|output)"), **asdict(constraint))
        gap = "\n" if is_repeated else random.choice([" ", " ", " ", "\n", "\n\n"])
        prompt = wording + gap + prompt if random.random() < 0.15 and not is_repeated else prompt + gap + wording
    return prompt


def can_be_obeyed(constraints: list[Constraint]) -> bool:
    """Say whether the phrase that must end the response, if there is one, is free of what the response must avoid."""
    endings = [each.phrase for each in constraints if each.kind == "last_phrase"]
    bans = [each for each in constraints if each.kind in ("no_commas", "forbidden_words")]
    return all(obeys(ending, ban) for ending in endings for ban in bans)


def make_row(topics: list[str], names: list[str], category: str) -> dict:
    """Return one row of a data set. The trainer sends `prompt` to the policy, and the other columns to the rewards."""
    request = make_request(topics)
    candidates = WORDS
    if category == "training":
        # The policy almost never writes a word just because it was asked to, so it would never be rewarded for that.
        # It does write its topic's words. Asking for those too gives it some successes to learn from.
        candidates = [word for word in words(request["topic"]) if len(word) > 3] + random.sample(WORDS, 4)
    constraints = make_constraints(names, request, candidates)
    while not can_be_obeyed(constraints):
        constraints = make_constraints(names, request, candidates)
    columns = {"topic": request["topic"], "constraints": list(map(asdict, constraints)), "category": category}
    return {"prompt": write_prompt(request, constraints)} | columns


def some_kinds(kinds: list[str]) -> list[str]:
    # One prompt in ten has no constraint. Without those, nothing would keep the policy's plain answers plain.
    return pick_kinds(kinds, random.choices([0, 1, 2, 3], weights=[1, 2, 5, 2])[0])


def training_rows(count: int, kinds: list[str] = TRAINED) -> list[dict]:
    return [make_row(TRAIN_TOPICS, some_kinds(kinds), "training") for _ in range(count)]


def test_rows(count: int, kinds: list[str] = TRAINED) -> list[dict]:
    """Return prompts on new topics: `count` with trained kinds, and fewer with a kept-out kind or with none."""
    rows = [make_row(TEST_TOPICS, pick_kinds(kinds, 1 + i % 3), "trained_kinds") for i in range(count)]
    rows += [make_row(TEST_TOPICS, [KEPT_OUT[i % len(KEPT_OUT)]], "new_kinds") for i in range(count // 5)]
    return rows + [make_row(TEST_TOPICS, [], "no_constraint") for _ in range(count * 3 // 10)]
