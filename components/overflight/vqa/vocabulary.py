"""The lexicon of questions, grouped by token. A question with any other word is rejected.

Every entry is a regular expression over lower-case words without punctuation. At each offset in a question, the first
token that matches is taken.
"""

from enum import StrEnum, auto


class Token(StrEnum):
    """The semantic category of a word or phrase."""

    FILLER = auto()
    SUBJECT = auto()
    """A class or a kind, by one of its names."""
    SINGULAR = auto()
    """The subject is one specific object, as in "the house"."""
    COUNT = auto()
    FRACTION = auto()
    HOW_MUCH = auto()
    WHICH = auto()
    WHAT = auto()
    TOTAL = auto()
    ANY = auto()
    ALL = auto()
    WHOLLY = auto()
    CONDITION = auto()
    LENGTH = auto()
    AREA = auto()
    WHEN = auto()
    FLOWN = auto()
    SCENE = auto()
    NOT = auto()
    AND = auto()
    WET = auto()
    DRY = auto()
    FLOOD = auto()
    TOUCHING = auto()
    """A word that locates water at an object. Without one, a home that has no water may only lack its supply."""
    LINKING_VERB = auto()
    """A verb that requires a state, as in "stayed dry"."""
    BLOCKED = auto()
    REACHED = auto()
    UNSURE = auto()
    SURE = auto()
    SEEN = auto()
    UNSEEN = auto()
    NEWLY = auto()
    DRY_AGAIN = auto()
    DEPTH = auto()
    DEEPEST = auto()
    PEOPLE = auto()
    WHO = auto()
    SUMMARY = auto()


KIND_WORDS = {
    "building": (
        *("house", "home", "structure", "dwelling", "residence", "property", "address", "household", "premises"),
        *("rooftop", "roof", "building footprint", "housing unit", "housing stock", "housing"),
    ),
    "road": (
        *("street", "roadway", "road network", "street network", "route", "lane", "road surface", "pavement"),
        *("carriageway", "road segment", "road section", "street segment", "stretch of road", "stretches of road"),
        *("stretch", "section", "section of road", "sections of road", "highway"),
    ),
    "water": ("body of water", "water body"),
}
VEHICLE_WORDS = ("truck", "van", "lorry", "suv", "pickup")

_DETERMINER = "(?:(?:the|this|that|these|those|our|my|your|a|an|any) )?"
_CREW = "(?:crew|team|responder|rescuer|ambulance|unit|engine|emergency service|emergency vehicle)s?"
_VEHICLE = f"(?:{_CREW}|(?:vehicle|car|truck|traffic|fire truck|fire engine)s?)"
_SCENE = (
    "(?:image|photo|photograph|picture|pic|scene|frame|shot|view|area|site|town|city|village|neighbou?rhood|subdivision"
    "|community|district|place|location|land|ground|zone|region|block|map|survey|imagery|flight|footprint|terrain"
    "|data|aoi)s?"
)
_SURVEY = "(?:survey|flight|pass|flyover|overflight|imagery|mapping|time|run|map|one|result|report)"
_WATER = "(?:flood ?)?waters?"

_FLOOD = f"(?:{_WATER}|flood(?:ing)?)"
_BEFORE = "(?:before|earlier|previously|last time|yesterday)"
_REVIEW = "(?:look|review|check|checking|verification|verifying)"
_DRIVE = (
    f"(?:get(?: {_DETERMINER}{_VEHICLE})? "
    "(?:to|through|down|along|past|across|out|in)|use|make it (?:through|down|along)"
    f"|(?:drive|driven|pass|travel)(?: {_DETERMINER}{_VEHICLE})?(?: (?:up to|to|on|down|along|through))?)"
)
_WAS_WET = f"(?:were|was) (?:flooded|under ?water|wet|inundated|submerged)(?: {_BEFORE})?(?: but| and)?"
_EARLIER = (
    f"(?:{_DETERMINER}(?:last|previous|earlier|prior|first) "
    f"{_SURVEY}|(?:yesterday|last week|this morning)(?: s {_SURVEY})?)"
)

_LEXICON: tuple[tuple[Token, tuple[str, ...]], ...] = (
    (
        Token.FILLER,
        (
            "(?:can|could|would) you(?! (?:drive|get|reach|pass))",
            "(?:i|we) (?:would like|need|want)(?: to (?:know|see))?|let (?:me|us) know|do (?:you|we) (?:know|have)",
            "(?:can|could|may) (?:i|we) (?:get|have) (?=(?:a|the) (?:count|list|total|number))",
            "(?:show|tell) (?:me|us) (?=how|whether|if)|(?:show|shows|showing|contain|contains) (?=any|a )",
            f"for {_DETERMINER}(?:sitrep|report|briefing|log|record)|(?:for|to) {_DETERMINER}{_VEHICLE}",
            f"(?<!covered )(?:by|via) (?:road|car|vehicle|truck|land)|from {_DETERMINER}(?:air|outside)",
            "right now|at (?:the moment|present)|so far|at all|in all|all together|all told|or not$|yes or no",
            "^ok(?:ay)?|thank you|looking at|dealing with|talking about|signs? of|evidence of|out of (?=the|all)",
            "should (?=.*(?:avoid|close))|because of|due to|anyone s|as a (?=percent)",
        ),
    ),
    (
        Token.DEPTH,
        (
            f"how deep(?:ly)?|how high (?:is|was|are) (?=the {_FLOOD})",
            "(?:max(?:imum)? |greatest |peak )?(?:flood )?depths?",
        ),
    ),
    (Token.DEEPEST, ("(?:at its |at the )?deepest(?: point)?|most deeply",)),
    (
        Token.PEOPLE,
        (
            "how (?:large|big) (?=is the population)",
            "people|persons?|residents?|inhabitants?|occupants?|population|individuals",
            "(?:who )?(?:lives?|living|reside)",
        ),
    ),
    (Token.WHO, ("who",)),
    (
        Token.SUMMARY,
        (
            "summar(?:y|i[sz]e)|sum (?:it )?up|overview|sitrep|(?:situation|status) (?:report|update)",
            "brief(?:ing| me| us)",
            "how bad|(?<=^what is the )(?:current |overall )?situation$",
        ),
    ),
    (
        Token.DRY_AGAIN,
        (
            "(?:no longer|not any ?more) (?:flooded|under ?water|inundated|submerged|in (?:the )?water|wet|affected)",
            "dry again|back to (?:being )?dry|dried(?: (?:out|up|off))?|recovered|drained|re ?emerged",
            "back (?:above|out of) (?:the )?water|(?:previously|formerly|once) (?:flooded|submerged|inundated)",
            f"{_WAS_WET}(?= .*(?:dry|dried))",
            "(?:come|came) out of (?:the )?(?:water|flood)",
            f"(?:{_DETERMINER}{_WATER} (?:has |have )?)?(?:receded|gone "
            "down|retreated|dropped back|pulled back)(?: from)?",
        ),
    ),
    (
        Token.NEWLY,
        (
            f"(?:since|compared (?:to|with)|than) {_EARLIER}|newly|new|freshly|additional|(?<=many )more",
            f"(?:were|was) dry(?:(?: {_BEFORE})? (?:but|and)| {_BEFORE})|extra|for the first time",
            f"(?:were|was) not(?: flooded)? (?:before|(?:on |in )?{_EARLIER})",
        ),
    ),
    (
        Token.AREA,
        (
            "(?:square|sq) (?:met(?:er|re)s?|m|kilomet(?:er|re)s?|km|feet|foot|ft|yards?|miles?|mi)",
            "(?:k?m|ft|mi)2|sqm|sqft|hectares?|ha",
            "acres?|acreage|how (?:large|big|extensive)|extent|size|surface area",
        ),
    ),
    (
        Token.LENGTH,
        (
            "(?:linear )?(?:(?:kilo|centi)?met(?:er|re)s|[kc]?m|miles|feet|ft|yards|inches)|length|distance|mileage",
            "how long (?=a |of |is the (?:flooded|submerged))",
        ),
    ),
    (Token.COUNT, ("how many|(?:number|count|tally) of|no of|counted|(?:count|tally)(?: up)?|number|num",)),
    (Token.FRACTION, ("share|percent(?:age)?|pct|fraction|proportion|portion|ratio|(?:what|which) part",)),
    (Token.HOW_MUCH, ("how much",)),
    (Token.WHEN, ("when|(?:date|day|time)(?: and time)?|timestamp|how (?:old|recent|current|fresh)",)),
    (
        Token.FLOWN,
        ("flown|fly|flew|captured?|taken(?! on)|collected|acquired|acquisition|take place|carried out|conducted",),
    ),
    (
        Token.CONDITION,
        ("(?:flood )?(?:conditions?|state|status)|situation|shape|how (?:is|are|does|do)|(?:look )?like",),
    ),
    (
        Token.WHICH,
        (
            "which|list|show(?= me| us)|^show|point (?:out|to)|identify|mark|highlight|name|where (?:is|are)",
            "locate|outline|flag|pull up|(?:addresses|names|locations) of|pick out|^find|display|circle",
        ),
    ),
    (Token.WHAT, ("what",)),
    (
        Token.ANY,
        (
            "(?:any|some) (?:part|section|stretch)(?= of)",
            "(?:is|are) there(?= .)|any|some|anything|anywhere|at least one|a single",
        ),
    ),
    (Token.ALL, ("all the way|end to end|all|every(?: single| last)?|each|entire|whole",)),
    (Token.WHOLLY, ("entirely|completely|fully|totally",)),
    (Token.TOTAL, ("total|altogether|overall",)),
    (
        Token.REACHED,
        (
            "(?:(?:a )?dry |road |vehicle |safe |open )?(?:access|(?:way|route|road) (?:in and out|in or out|out))",
            "reachable|accessible|passable|drive?able|usable|navigable|open(?! water)|trafficable",
            f"(?:safe|ok|okay|fine|good) (?=for {_DETERMINER}{_VEHICLE})",
            "(?:safe|ok|okay|fine|good|clear|possible) to (?:drive|use|cross|travel|pass)(?: (?:on|down|along"
            "|through))?",
            f"(?:{_DETERMINER}{_VEHICLE} (?:can )?(?:still )?)?{_DRIVE}",
            f"(?:{_DETERMINER}{_VEHICLE}|we|you) (?:can |could )?(?:still )?reach|be reached|(?<=not )reach",
        ),
    ),
    (
        Token.BLOCKED,
        (
            "cut ?off|cut|isolated|stranded|marooned|unreachable|inaccessible|impassable|impassible|blocked",
            "closed?|unusable|undrive?able|severed|avoid(?! (?:the )?flood)|out of (?:action|reach)",
        ),
    ),
    (
        Token.UNSURE,
        (
            "unsure|uncertain|inconclusive|ambiguous|doubtful|unclear|borderline|undetermined|unconfirmed",
            "(?:need(?:s|ing)?|should|must|have)(?: we| someone| a crew)?(?: to)?(?: be)? (?:verif(?:y|ied)"
            "|(?:double )?check(?:ed)?|review(?:ed)?|inspect(?:ed)?)",
            "questionable|in doubt|low confidence|(?:need to be |be )?(?:double |re ?)checked|too close to call",
            "(?:needs?|needing|requires?|requiring|for) "
            f"{_DETERMINER}(?:(?:second|closer|manual|human|ground) )?{_REVIEW}",
        ),
    ),
    (Token.SURE, ("sure|certain|confident|tell (?=about)|tell$|determined?|classif(?:y|ied)|decided?|call",)),
    (
        Token.UNSEEN,
        (
            "unseen|miss(?:ed)?(?! by the flood)|hidden|obscured|unsurveyed|out of view|no (?:imagery|coverage"
            "|data)|left out|blind spots?",
            "(?:(?:fall|fell|lie) )?(?:outside|beyond)(?: of)?(?: the| our)?(?: drone| survey| flight)? (?:coverage"
            "|imagery|survey)",
        ),
    ),
    (
        Token.DRY,
        (
            f"(?:non|un) ?(?:flooded|affected|submerged|touched|impacted)|(?:high and )?dry|out of (?:the )?{_WATER}",
            f"above (?:the )?{_WATER}(?: ?line)?|(?:free|clear|safe) (?:of|from) {_DETERMINER}(?:standing )?{_FLOOD}",
            "(?:flood|water) free|clear|(?:escaped?|avoid(?:ed)?|spared(?: "
            f"by| from)?|missed by)(?: {_DETERMINER}{_FLOOD})?",
        ),
    ),
    (
        Token.WET,
        (
            "flooded(?: out)?|submerged|inundated|under ?water|swamped|waterlogged|awash|wet|hit|overtopped",
            f"(?:flood )?(?:affect(?:ed)?|impact(?:ed)?)|washed over|(?:took|take|taken|taking) on {_WATER}|(?:gone"
            "|went|go) under|under$",
        ),
    ),
    (Token.FLOOD, ("flood ?waters?|standing water|flooding|floods?|inundation",)),
    (
        Token.TOUCHING,
        (
            "(?:in|under|into) (?=(?:the )?water)|over|around|surround(?:ed|ing|s)?|reach(?:ed|es|ing)?",
            "touch(?:ed|es|ing)?|got (?:to|into)|sit(?:s|ting)?|stand(?:s|ing)?|(?<=water )(?:on|across|at)",
            "cover(?:ed|ing|s)?(?= (?:by|in|with) (?!total|all|the (?:survey|drone|flight|imagery))|.*water)|covering",
        ),
    ),
    (
        Token.LINKING_VERB,
        (
            "stay(?:ed|s|ing)?|remain(?:ed|s|ing)?|kept",
            "left(?= (?:dry|under|cut|stranded|isolated))|end(?:ed)? up|came|come|become|became",
            "marked|flagged|listed|classed|rated|labell?ed",
        ),
    ),
    (Token.SEEN, ("visible|seen|see|surveyed|mapped|imaged|photographed|observed|cover(?:ed|s)?|assess(?:ed)?",)),
    (Token.NOT, ("not|no|without|lost|lose|lack|lacking|unable to|never",)),
    (Token.AND, ("and|or",)),
    (Token.SCENE, (_SCENE,)),
    (
        Token.FILLER,
        (
            "the|a|an|this|that|these|those|there|here|it|its|they|them|their|ones|one|me|us|i|we|you|our|my|your",
            "is|are|was|were|be|been|being|has|have|had|having|do|does|did|can|could|got|get",
            "of|in|on|at|to|from|for|by|with|within|inside(?= th)|across|throughout|about|as|up|into|where|whether|if",
            "please|pls|kindly|thanks|hi|hey|so|just|quick|quickly|question|tell|give|confirm|check|provide|know"
            "|describe|s",
            "now|currently|current|presently|today|still|already|actually|really|exactly|roughly|approximately",
            "approx|rough|estimate|estimated|given|general|present|shown|shows?|showing|contains?|appears?|looks?",
            "looking|seems?|find|found|spot|spotted|detect|detected|identified|pictured|located|make out|parked",
            "results?|drone|model|system|analysis|aerial|backyard|includes?|included|individual|separate|different"
            f"|{_CREW}",
        ),
    ),
)
TOKEN_PATTERNS = [(token, "|".join(patterns)) for token, patterns in _LEXICON]
