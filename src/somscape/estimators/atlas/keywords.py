"""The keywords of each cluster, by TF-IDF."""

import re
from collections.abc import Sequence

import numpy as np

_MAX_KEYWORDS = 8
_MIN_TEXT_COUNT = 2
#: The fraction of a cluster's texts with a keyword exceeds this multiple of that of the others.
_MIN_FREQUENCY_RATIO = 1.5
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han.
_COMBINING = "\u0300-\u036f\u0900-\u0963\u0971-\u0dff"  # `\w` lacks accents and Indic vowel signs.
_WORD = re.compile(rf"[^\W\d_{_UNSPACED}](?:[^\W{_UNSPACED}]|[{_COMBINING}]){{1,39}}")
_CHARACTER_PAIR = re.compile(f"(?=([{_UNSPACED}]{{2}}))")


def find_keywords(
    texts: Sequence[str], clusters: np.ndarray, weights: np.ndarray, n_clusters: int
) -> list[list[str]]:
    """Return the terms whose mean TF-IDF weight in each cluster most exceeds that in the others.

    `weights` is the number of rows that each text represents.
    """
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfVectorizer

    def split_terms(text: str) -> list[str]:
        words = [word for word in _WORD.findall(text.lower()) if word not in ENGLISH_STOP_WORDS]
        return words if text.isascii() else words + _CHARACTER_PAIR.findall(text)

    keywords: list[list[str]] = [[] for _ in range(n_clusters)]
    if not any(map(split_terms, texts)):
        return keywords
    vectorizer = TfidfVectorizer(analyzer=split_terms, sublinear_tf=True)
    matrix, terms = vectorizer.fit_transform(texts), vectorizer.get_feature_names_out()
    occurrences = matrix.sign()
    totals = np.array([weights @ matrix, weights @ occurrences])
    for cluster in np.unique(clusters):
        is_member = clusters == cluster
        members, member_weights = occurrences[is_member], weights[is_member]
        sums = np.array([member_weights @ matrix[is_member], member_weights @ members])
        means, frequencies = sums / member_weights.sum()
        other_means, other_frequencies = (totals - sums) / (weights[~is_member].sum() or 1)
        is_eligible = np.bincount(members.indices, minlength=len(terms)) >= _MIN_TEXT_COUNT
        is_eligible &= frequencies > _MIN_FREQUENCY_RATIO * other_frequencies
        eligible = np.flatnonzero(is_eligible & (means > other_means))
        order = eligible[np.argsort((other_means - means)[eligible], kind="stable")]
        by_singular: dict[str, str] = {}
        for term in terms[order[: 2 * _MAX_KEYWORDS]]:
            by_singular.setdefault(term.removesuffix("s"), term)
        keywords[cluster] = list(by_singular.values())[:_MAX_KEYWORDS]
    return keywords
