"""The English contractions that the text handlers spell out."""

# ending: (its meaning, the words that take it)
_REGULAR = {
    "n't": (
        "not",
        "are could did do does had has have is may might must need ought should was were would",
    ),
    "'d": ("would", "he i it she that there they we you"),
    "'ll": ("will", "he how i it she they we what who you"),
    "'re": ("are", "they we what you"),
    "'s": ("is", "he how it she that there what when where who why"),
    "'ve": ("have", "could i might must should so they to we what when where who why will would you"),
}

CONTRACTION_MAP = {
    word + ending: f"{word} {meaning}"
    for ending, (meaning, words) in _REGULAR.items()
    for word in words.split()
} | {
    "'cause": "because",
    "ain't": "is not",
    "can't": "cannot",
    "how'd": "how did",
    "i'm": "i am",
    "let's": "let us",
    "ma'am": "madam",
    "o'clock": "of the clock",
    "sha'n't": "shall not",
    "shan't": "shall not",
    "so's": "so as",
    "where'd": "where did",
    "won't": "will not",
    "y'all": "you all",
}
