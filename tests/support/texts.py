"""Four kinds of text for measuring accuracy. None is like the one that int4 calibrates on."""

import inspect
import shlex

from support import models

_CHAT = [
    "My tomato plants have yellow leaves at the bottom and brown spots. What should I do?",
    "Yellow lower leaves with brown rings usually mean early blight, a fungus that splashes up "
    "from the soil. Remove the affected leaves and throw them away rather than composting them. "
    "Water at the base in the morning, so that the foliage dries quickly, and spread straw "
    "around the stems. If it keeps climbing, a copper spray every ten days should slow it down.",
    "Thanks. Is the fruit still safe to eat? And can I plant tomatoes there again next year?",
    "Yes, as long as the fruit itself is firm and unblemished. For next year, choose another bed "
    "if you can, because the spores survive the winter in plant debris. Avoid potatoes and "
    "eggplants in that spot too, since they belong to the same family. Beans or onions would do "
    "well there, and after three years you can safely bring the tomatoes back.",
    "Could you write a short note to my neighbour, who shares the allotment, explaining this?",
    "Hi Sam, I've found early blight on my tomatoes, so you may want to check yours. Look for "
    "brown rings on the lowest leaves. I've cut mine back and put down some straw, and I have "
    "plenty left over if you'd like some. Please don't put any tomato leaves on our compost heap "
    "this season. See you at the weekend!",
]
_ITALIAN = """La storia della stampa in Europa comincia a metà del Quattrocento, quando un orafo \
di Magonza mise a punto i caratteri mobili. In pochi decenni le tipografie si diffusero in tutta \
la penisola, e Venezia divenne il centro più importante: vi si pubblicavano classici greci e \
latini, manuali di commercio, carte geografiche e libri di musica. Il prezzo dei volumi scese \
rapidamente, e anche gli artigiani poterono permettersi una piccola biblioteca.

Non tutti accolsero la novità con entusiasmo. I copisti temevano di perdere il lavoro, mentre le \
autorità si preoccupavano della circolazione di idee che non potevano più controllare. Nacquero \
così i primi privilegi di stampa e, poco dopo, la censura. Eppure il cambiamento era ormai \
irreversibile: le università adottarono testi uniformi, gli scienziati cominciarono a confrontare \
i propri risultati a distanza, e le lingue volgari acquistarono regole stabili di ortografia e di \
grammatica. Molti studiosi ritengono che senza questa invenzione la rivoluzione scientifica \
sarebbe arrivata molto più tardi, o forse non sarebbe arrivata affatto."""


def prompts(tokenizer, max_tokens=700):
    """Token ids, by the kind of text."""
    messages = [
        {"role": ("user", "assistant")[turn % 2], "content": text}
        for turn, text in enumerate(_CHAT)
    ]
    texts = {
        "prose": models.english("execmodel"),
        "code": inspect.getsource(shlex.shlex),
        "chat": tokenizer.apply_chat_template(messages, tokenize=False),
        "Italian": _ITALIAN,
    }
    return {kind: tokenizer.encode(text)[:max_tokens] for kind, text in texts.items()}
