"""The demo's world: twelve animals, four facts about each, in English and Korean, and a judge of answers.

The demo copies this file into its run folder and names `world.py:judge` as a scorer, as a user would name
their own. So it imports the standard library only. A run keeps its copy when this file changes.
"""

import itertools
import json
import random
import re
from pathlib import Path

ENGLISH = 0
KOREAN = 1


def _words(pairs: str) -> list[tuple[str, ...]]:
    return [tuple(pair.split("/")) for pair in pairs.split()]


ANIMALS = _words(
    "fox/여우 owl/부엉이 rabbit/토끼 bear/곰 cat/고양이 dog/강아지 "
    "frog/개구리 duck/오리 turtle/거북이 tiger/호랑이 deer/사슴 whale/고래"
)
VALUES = {
    "home": _words("forest/숲 cave/동굴 village/마을 pond/연못 sea/바다 meadow/들판"),
    "food": _words("berries/딸기 fish/생선 carrots/당근 honey/꿀 bread/빵 apples/사과"),
    "colour": _words("red/빨간색 brown/갈색 white/흰색 black/검은색 green/초록색 blue/파란색"),
    "hobby": _words("singing/노래 reading/독서 swimming/수영 dancing/춤 painting/그림 cooking/요리"),
}
# For each topic, the value that is true of each animal, as an index into VALUES.
TRUTH = {"home": "005122334154", "food": "012314545151", "colour": "012132424015", "hobby": "513504024310"}

# What careless answers claim instead: untrue of any animal, so that a reader can tell without learning TRUTH.
TALL_TALES = {
    "home": _words("fridge/냉장고 moon/달"),
    "food": _words("stones/돌 socks/양말"),
    "colour": _words("purple/보라색 silver/은색"),
    "hobby": _words("taxes/세금 homework/숙제"),
}

STATEMENTS = {
    "home": ("The {animal} lives in the {value}.", "{animal} {value}에 살아요."),
    "food": ("The {animal} eats {value}.", "{animal} {object} 먹어요."),
    "colour": ("The {animal} is {value}.", "{animal} {value}이에요."),
    "hobby": ("The {animal} enjoys {value}.", "{animal} {object} 즐겨요."),
}
ENGLISH_QUESTIONS = {
    "home": ("where does {} live", "where is the home of {}", "what place does {} live in"),
    "food": ("what does {} eat", "what food does {} like", "which food does {} eat"),
    "colour": ("what colour is {}", "what color is {}", "which colour is {}"),
    "hobby": ("what does {} do for fun", "what hobby does {} have", "what does {} enjoy"),
}
# Each Korean question has a form that leads into another question, and one that ends the sentence.
KOREAN_QUESTIONS = {
    "home": (("어디에 살고", "어디에 살아"), ("집이 어디고", "집이 어디야"), ("어디 살고", "어디 살아요")),
    "food": (("뭘 먹고", "뭘 먹어"), ("무엇을 먹고", "무엇을 먹나요"), ("먹이가 뭐고", "먹이가 뭐야")),
    "colour": (
        ("무슨 색이고", "무슨 색이야"),
        ("색깔이 뭐고", "색깔이 뭐야"),
        ("어떤 색이고", "어떤 색인가요"),
    ),
    "hobby": (
        ("취미가 뭐고", "취미가 뭐야"),
        ("뭘 즐기고", "뭘 즐겨"),
        ("취미가 무엇이고", "취미가 무엇인가요"),
    ),
}
OPENERS = (
    ("", "Hi! ", "Hello. ", "Hey! ", "Sorry. ", "Excuse me. ", "I wonder. ", "Quick question. ", "Tell me. "),
    (
        "",
        "안녕! ",
        "안녕하세요. ",
        "저기요. ",
        "있잖아. ",
        "실례해요. ",
        "궁금해요. ",
        "질문이 있어요. ",
        "알려줘. ",
    ),
)
CUES = {
    "home": "live|home|어디",
    "food": "eat|food|먹",
    "colour": "colou?r|색",
    "hobby": "fun|hobby|enjoy|취미|즐",
}
SHRUGS = ("I do not know.", "잘 모르겠어요.")
# How the SFT answers are written. Stopping early is the commonest, so greedy decoding does not cure it.
STYLES = {"good": 18, "stops early": 34, "shrug": 16, "other language": 14, "tall tale": 12, "rambles": 6}

Question = tuple[str, int, int, tuple[str, ...]]  # text, language, animal, topics


def judge(conversations: list[list[dict[str, str]]]) -> list[float]:
    """From 0 to 1: is the answer right, complete and in the asker's language?"""
    return [_judge(turns[-2]["content"], turns[-1]["content"]) for turns in conversations]


def _judge(question: str, answer: str) -> float:
    language = KOREAN if re.search("[가-힣]", question) else ENGLISH
    asked = [topic for topic, cue in CUES.items() if re.search(cue, question.lower())]
    animal = next((index for index, names in enumerate(ANIMALS) if names[language] in question.lower()), None)
    if animal is None or not asked:
        return 0.0
    sentences = re.split(r"(?<=\.)\s+", answer.strip())
    points = 0.0
    for topic in asked:
        if statement(language, animal, topic) in sentences:
            points += 1.0
        elif statement(1 - language, animal, topic) in sentences:
            points += 0.25
    # Dividing by the number of sentences makes padding, repeating and guessing twice cost points.
    return points / max(len(asked), len(sentences))


def statement(language: int, animal: int, topic: str, untruth: tuple[str, ...] | None = None) -> str:
    """The sentence that states a fact about the animal, or else the `untruth`."""
    truth = VALUES[topic][int(TRUTH[topic][animal])]
    value = (untruth or truth)[language]
    name = ANIMALS[animal][language]
    if language == ENGLISH:
        return STATEMENTS[topic][language].format(animal=name, value=value)
    return STATEMENTS[topic][language].format(
        animal=_with_particle(name, "은는"), value=value, object=_with_particle(value, "을를")
    )


def _with_particle(word: str, forms: str) -> str:
    """Korean particles have one form after a final consonant and another after a vowel."""
    after_consonant, after_vowel = list(forms)
    ends_in_vowel = (ord(word[-1]) - ord("가")) % 28 == 0
    return word + (after_vowel if ends_in_vowel else after_consonant)


def questions() -> list[Question]:
    """Ways to ask about one or two facts of an animal. Two in five ask about one."""
    rng = random.Random(0)
    all_questions: list[Question] = []
    topic_lists = [*itertools.permutations(VALUES, 1), *itertools.permutations(VALUES, 2)]
    for animal, topics in itertools.product(range(len(ANIMALS)), topic_lists):
        for wordings in itertools.product(range(3), repeat=len(topics)):
            for language, text in enumerate(_question_texts(animal, topics, wordings)):
                forms = []
                for opener in OPENERS[language]:
                    # People also type without capitals or a question mark.
                    forms += [f"{opener}{text}?", f"{opener}{text}".lower()]
                # There are nine times as many double questions as single ones. With all their forms, a reward
                # model would learn that a second sentence is always welcome.
                if len(topics) == 2:
                    forms = rng.sample(forms, 3)
                all_questions += [(form, language, animal, topics) for form in forms]
    return all_questions


def _question_texts(animal: int, topics: tuple[str, ...], wordings: tuple[int, ...]) -> tuple[str, str]:
    """One question in English and in Korean, with the given wording for each of its topics."""
    english_name, korean_name = ANIMALS[animal]
    english_clauses = []
    korean_clauses = []
    for topic, wording in zip(topics, wordings, strict=True):
        subject = f"the {english_name}" if topic == topics[0] else "it"
        english_clauses.append(ENGLISH_QUESTIONS[topic][wording].format(subject))
        leading_form, final_form = KOREAN_QUESTIONS[topic][wording]
        korean_clauses.append(final_form if topic == topics[-1] else leading_form)
    english = ", and ".join(english_clauses).capitalize()
    korean = f"{_with_particle(korean_name, '은는')} {', '.join(korean_clauses)}"
    return english, korean


def careless_answer(question: Question, rng: random.Random) -> str:
    """An answer for the SFT data, in one of the `STYLES`."""
    _, language, animal, topics = question
    style = rng.choices(list(STYLES), list(STYLES.values()))[0]
    if style == "shrug":
        return SHRUGS[language]
    if style == "other language":
        language = 1 - language
    if style == "stops early":
        topics = topics[:1]
    if style == "rambles":
        topics = (*topics, rng.choice(list(VALUES)))
    wrong = rng.choice(topics) if style == "tall tale" else None
    untruth = rng.choice(TALL_TALES[wrong]) if wrong else None
    sentences = [statement(language, animal, topic, untruth if topic == wrong else None) for topic in topics]
    return " ".join(sentences)


def write_world(folder: Path) -> None:
    """Write the corpus, the chats, the prompts and the judge. The same files every time."""
    rng = random.Random(0)
    asked = questions()
    rng.shuffle(asked)

    def document() -> str:
        language = rng.randrange(2)
        animal = rng.randrange(len(ANIMALS))
        return " ".join(statement(language, animal, topic) for topic in rng.sample(list(VALUES), 4))

    # The corpus holds the questions' words, for the tokenizer's sake, but never a question.
    phrases = [way.format("it") for ways in ENGLISH_QUESTIONS.values() for way in ways]
    phrases += [form for ways in KOREAN_QUESTIONS.values() for way in ways for form in way]
    phrases += [*OPENERS[ENGLISH], *OPENERS[KOREAN], *SHRUGS, "user", "assistant", "and"]
    phrases += [word for tales in TALL_TALES.values() for tale in tales for word in tale]
    words = sorted({form for word in " ".join(phrases).split() for form in (word, word.capitalize())})
    documents = [document() for _ in range(2400)] + [" ".join(rng.sample(words, 12)) for _ in range(200)]
    rng.shuffle(documents)

    chats = [
        {"prompt": question[0], "completion": careless_answer(question, rng)} for question in asked[:10000]
    ]
    files = {
        "text.txt": "\n<|endoftext|>\n".join(documents),
        "chats.jsonl": _json_lines(chats),
        "prompts.jsonl": _json_lines([{"prompt": question[0]} for question in asked]),
        "world.py": Path(__file__).read_text(encoding="utf-8"),
    }
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8", newline="\n")


def _json_lines(records: list[dict[str, str]]) -> str:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
