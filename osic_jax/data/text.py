"""The scoring tokenizer. It follows pycocoevalcap's, so that what we train on is what gets scored.

That one is Stanford's Penn Treebank lexer, lower-cased and with punctuation dropped. We depart from it where
it loses letters (outside the Basic Multilingual Plane, and at some marks and joiners), and where it would
split its own output differently, since generated captions are tokenized again.
"""

import functools
import itertools
import re
import unicodedata

# Words that keep their full stop.
_ABBREVIATIONS = """
    jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri
    ala ariz calif colo conn ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla penn tenn va vt
    wis wisc wyo inc co cos corp pty ltd plc rt dept assn univ intl sys natl mfg mtg elec
    tel est ext sq jr sr bros ph.d ed.d blvd rd esq etc al seq bldg vs cf alex wm jos
    mr mrs ms dr drs prof profs sen sens rep reps atty lt col gen messrs gov govs adm rev maj sgt cpl pvt capt
    st ste ave pres lieut hon brig cmdr pfc spc supt det mt ft adj adv asst assoc ens insp mlle mme msgr
"""
_FUSED = {
    "cannot": ("can", "not"),
    "gimme": ("gim", "me"),
    "gonna": ("gon", "na"),
    "gotta": ("got", "ta"),
    "lemme": ("lem", "me"),
    "wanna": ("wan", "na"),
}
# pycocoevalcap means to drop round and curly brackets, but looks for their names in upper case.
_BRACKETS = str.maketrans({"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"})
_SPELLINGS = str.maketrans(
    dict.fromkeys("\u2019\u0092", "'")
    | dict.fromkeys("\u2018\u201b\u0091", "`")
    | dict.fromkeys("“”«»\u2039\u203a\u0093\u0094…\u2012\u2013—―\u0096\u0097", '"')  # Dropped like a quote.
    | dict.fromkeys("\u00ad", "")
    | {"¼": " 1/4 ", "½": " 1/2 ", "¾": " 3/4 ", "⅓": " 1/3 ", "⅔": " 2/3 "}
    | {"£": " # ", "€": " $ ", "¤": " $ ", "¢": " cents "}
)
_ENTITIES = {"amp": "&", "apos": "'", "quot": '"', "lt": " < ", "gt": " > ", "nbsp": " "}
_ENTITIES |= {"mdash": " ", "ndash": " "}
_ENTITY = re.compile(f"&({'|'.join(_ENTITIES)});")
_PUNCTUATION = re.compile(r"""[?!,:;"]|\.+|-{1,4}|['`]+""")
_NUMBER_LABEL = re.compile(r"(?:ca|figs?|prop|nos?|art|pp|op)\.")
_SPACED_NUMBER = re.compile(rf"\b({_NUMBER_LABEL.pattern}) (?=\d)", re.IGNORECASE)
_SENTENCE_AFTER_LETTER = re.compile(
    r"(?<!\S)([A-Za-z])\.(?=\s+(?:A|An|As|At|But|He|Her|Here|If|In|It|Many|More|Now|One|Other|Our|She|Some"
    r"|That|The|Their|Then|There|These|They|This|We|What|When|While|You)(?!\S))"
)
_INITIAL = re.compile(r"[a-z]\.")
_LOOK_AHEAD = 200  # Bounds the quadratic cost of trying every rule at every position.


def tokenize(caption: str) -> list[str]:
    """Returns lower-cased, composed words without punctuation. Joined with spaces, they tokenize to themselves."""
    if ". " in caption:
        caption = _SENTENCE_AFTER_LETTER.sub(r"\1", caption)
        caption = _SPACED_NUMBER.sub("\\1\0", caption)  # "no. 5" keeps its stop, so lex it as one chunk.
    words: list[str] = []
    for chunk in unicodedata.normalize("NFC", caption.lower()).split():
        if chunk.isalpha() and chunk not in _FUSED:
            words.append(chunk)
        else:
            words += _split(chunk)
    if words and _INITIAL.fullmatch(words[-1]):  # "the letter b." ends a sentence.
        words[-1] = words[-1][0]
    return words


@functools.lru_cache(maxsize=1 << 16)
def _split(chunk: str) -> tuple[str, ...]:
    """Returns the words of a run of lower-case text without spaces."""
    text = _ENTITY.sub(lambda match: _ENTITIES[match[1]], chunk).translate(_SPELLINGS)
    words: list[str] = []
    for part in unicodedata.normalize("NFC", text).split():  # A soft hyphen may have kept marks apart.
        start = 0
        while start < len(part):
            token = _next_token(part, start)
            start += len(token)
            if token in _FUSED:
                words += _FUSED[token]
            elif token != part and not _NUMBER_LABEL.fullmatch(token):
                words += _split(token)  # What it would become when read again on its own.
            elif not _is_dropped(token):
                words.append(token.translate(_BRACKETS))
    return tuple(words)


def _next_token(text: str, start: int) -> str:
    """Returns the longest match at `start`, and the earlier rule's in a tie."""
    best, reach = text[start], start
    for rule in _rules():
        match = rule.match(text, start)
        if match and match.end() > reach:
            best, reach = match[1], match.end()
    return best


def _is_dropped(token: str) -> bool:
    if len(token) == 1 and not token.isalnum():
        # Control characters, emoji and their modifiers are not words.
        kind = unicodedata.category(token)
        if kind[0] == "C" or "\ufe00" <= token <= "\ufe0f" or token == "\ufffd":
            return True
        if token > "\uffff" and kind[0] != "M":
            return True
    return _PUNCTUATION.fullmatch(token) is not None


@functools.cache
def _rules() -> list[re.Pattern[str]]:
    """Returns the lexer's rules. Group 1 is the token; what follows it counts towards the match and is read again."""
    codes = itertools.chain(range(0x300, 0xFE00), range(0xFE10, 0x20000), range(0xE0100, 0xE01F0))
    marks = "".join(c for c in map(chr, codes) if unicodedata.category(c)[0] == "M")
    letter = r"[^\W\d_²³¹⁰-₎⅐-⅟]"
    # Python's \w leaves out combining marks, and the joiners inside Persian and Indic words.
    part = rf"(?:{letter}|\d|[{marks}]|[\u200c\u200d](?={letter}))"
    run = rf"(?:{letter}|\d|[{marks}]){part}*+"
    word = rf"{letter}{part}*+(?:[.!?]{letter}{part}*+)*"
    elided = rf"(?:[dol]['`](?={part}{part}))?{run}"
    acronym = r"[a-z](?:\.[a-z])*"
    clitic = r"'(?:[msd]|re|ve|ll)"
    slashed = r"[a-z0-9]++(?:-[a-z]++){0,2}"
    abbreviations = "|".join(map(re.escape, _ABBREVIATIONS.split()))
    rules = [
        r"(-[lr][rsc]b-)",
        r"(</?[a-z][a-z0-9_:.-]*+/?>)",
        r"""(https?://[^"<>|(){}\[\]]+[^"<>|.!?(){}\[\],-])""",
        rf"([a-z0-9][a-z0-9._+-]{{0,{_LOOK_AHEAD}}}@[a-z0-9-]+(?:\.[a-z0-9-]+)*)",
        rf"({word}){clitic}",
        r"([a-z]*[a-mo-z])n['`]t",
        rf"({clitic})(?![a-z])",
        r"(n't)(?![a-z])",
        r"('t)(?:is|was|$)(?![a-z])",
        r"('n'|'n(?![a-z])|'(?:em|till?|cause|[2-9]0s|\d\d$)(?![a-z0-9])|(?:dunkin|somethin|ol|[ldj])')",
        r"(c'mon|e'er|s'mores|ev'ry|li'l|nat'l|nor'easter|cont'd)",
        rf"({letter}+[aeiouy]'[aeiou]{letter}*)",
        rf"(y')(?:{letter}|$)",
        rf"({word})",
        r"(\d{1,2}[-/]\d{1,2}[-/]\d{2,4})",
        r"([-+]?(?:\d*(?:[.:,]\d+)+|\d+))",
        r"((?:\d{1,4}-)?\d{1,4}/\d{1,4})",
        rf"((?:{abbreviations}|{acronym})\.)(?:.|$)",
        rf"({_NUMBER_LABEL.pattern})\0?\d",
        rf"({elided}(?:[-_\u2010\u2011]{elided})*)",
        rf"([a-z0-9][a-z0-9.,]{{0,{_LOOK_AHEAD}}}+(?:-(?:{acronym}\.[a-z]\.|[a-z0-9]+))+)",
        rf"({slashed}(?:/{slashed}){{1,2}})",
        r"([a-z]{1,2}&[a-z]{1,2})(?![a-z])",  # AT&T, A&M: the lexer joins capitals, and we see none.
        rf"(c\+\+|[cf]#|us\$|#{word}|@[a-z_][a-z_0-9]*)",
        r"([:;=]-?(?:[()]|-[lr]rb-))(?![a-z0-9])",
        r"(\.{3,}|-+|[?!]+|\*+|_+|#+|@+|<<|>>|[²³¹⁰-⁹]+|[₀-₉]+)",
    ]
    return [re.compile(rule) for rule in rules]
