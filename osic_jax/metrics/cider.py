"""CIDEr-D (Vedantam et al., 2015) in NumPy, fast enough to be a reward. It equals pycocoevalcap's "CIDEr".

Every n-gram of the references has an exact integer id: the rank of (its prefix's id, its last word). The
references are kept as a sparse matrix with one row for each (image, n-gram), so scoring is a few sorts and
binary searches over the whole batch.

Axes: n captions, L words, V words of a vocabulary, P word positions of captions laid end to end.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

_ORDERS = 4
_SIGMA = 6.0
_END = 0  # Words count from 1, so no text can spell the end token.
_LAST_KEY = np.iinfo(np.int64).max  # Ends each sorted table, so that a search never runs off it.


class CiderD:
    """Scores captions against fixed references, on pycocoevalcap's scale (papers multiply by 100).

    `references[i]` holds image i's tokenized captions. Document frequencies come from all of them, so a
    score never depends on its batch, and with a single image every score is 0. With `end_token`, the end of
    a caption counts as a word in candidates, references and frequencies.
    """

    def __init__(self, references: Sequence[Sequence[Sequence[str]]], *, end_token: bool = False) -> None:
        counts = np.array([len(captions) for captions in references], np.int64)
        if len(counts) == 0 or not counts.all():
            raise ValueError("CIDEr-D needs at least one image, and at least one reference for each")
        captions = list(itertools.chain.from_iterable(references))
        numbering: defaultdict[str, int] = defaultdict(itertools.count(1).__next__)
        lengths = _lengths(captions)
        words = np.fromiter(map(numbering.__getitem__, itertools.chain.from_iterable(captions)), np.int64)
        if end_token:
            words, lengths = np.insert(words, np.cumsum(lengths), _END), lengths + 1

        self._end_token = end_token
        self._ids = dict(numbering)
        self._radix = len(numbering) + 2  # The last digit stands for any word that no reference has.
        self._reference_counts = counts
        self._reference_lengths = lengths
        self._index(words, np.repeat(np.arange(len(counts)), counts))

    def _index(self, words: Int[np.ndarray, "P"], image_of: Int[np.ndarray, "captions"]) -> None:
        images, captions = len(self._reference_counts), len(image_of)
        caption, left = _positions(self._reference_lengths)
        self._tables: list[Int[np.ndarray, "grams"]] = []  # Sorted keys of the 2-, 3- and 4-grams.
        idfs, keys, sizes, owners, weights, scaled = [], [], [], [], [], []
        at, grams, kinds, first_id = np.arange(len(words)), words, self._radix, 0
        for order in range(_ORDERS):
            if order:
                fits = left[at] > order
                at = at[fits]
                table, grams = np.unique(grams[fits] * self._radix + words[at + order], return_inverse=True)
                self._tables.append(np.append(table, _LAST_KEY))
                kinds = len(table) + 1  # As with words, the last id is for the unseen.
            pairs, count = np.unique(grams * captions + caption[at], return_counts=True)
            gram, owner = np.divmod(pairs, captions)
            key, size = np.unique((gram + first_id) * images + image_of[owner], return_counts=True)
            frequency = np.bincount(key // images - first_id, minlength=kinds)
            # One logarithm for both terms, so that an n-gram of every image weighs exactly 0.
            idf = np.log(images / np.maximum(frequency, 1))
            weight = count * idf[gram]
            idfs.append(idf)
            keys.append(key)
            sizes.append(size)
            owners.append(owner.astype(np.int32))
            weights.append(weight)
            scaled.append(weight * _inverse_norms(owner, weight, captions)[owner])
            first_id += kinds
        self._first_ids = np.cumsum([0, *map(len, idfs)])
        self._idf = np.concatenate(idfs)
        self._row_keys = np.concatenate([*keys, [_LAST_KEY]])
        self._row_starts = np.cumsum(np.concatenate([[0], *sizes]))
        self._owners = np.concatenate(owners)
        self._weights = np.concatenate(weights)
        self._scaled_weights = np.concatenate(scaled)

    def word_ids(self, words: Sequence[str]) -> Int[np.ndarray, "V"]:
        """The ids that `score_ids` takes. Map a whole vocabulary in one call.

        Words that no reference has match nothing. Each gets an id of its own within the call, because a
        repeated word weighs more in a caption's norm than two different ones.
        """
        unseen: defaultdict[str, int] = defaultdict(itertools.count(self._radix - 1).__next__)
        return np.array([self._ids.get(word) or unseen[word] for word in words], np.int64)

    def score(self, images: Sequence[int], candidates: Sequence[Sequence[str]]) -> Float[np.ndarray, "n"]:
        """The score of each tokenized candidate against the references of the image at that index."""
        lengths = _lengths(candidates)
        words = self.word_ids(list(itertools.chain.from_iterable(candidates)))
        if self._end_token:
            words, lengths = np.insert(words, np.cumsum(lengths), _END), lengths + 1
        return self._score(np.asarray(images, np.int64), words, lengths)

    def score_ids(
        self,
        images: Int[np.ndarray, "n"],
        ids: Int[np.ndarray, "n L"],
        lengths: Int[np.ndarray, "n"],
        ended: Bool[np.ndarray, "n"],
    ) -> Float[np.ndarray, "n"]:
        """`score` for padded rows of `word_ids`.

        `lengths` leaves out the end token, and entries past it are ignored. A caption that was cut at the
        length limit has not `ended`, and gets no end token.
        """
        rows, width = ids.shape
        lengths = np.asarray(lengths, np.int64)
        if rows and not 0 <= lengths.min() <= lengths.max() <= width:
            raise ValueError(f"lengths must lie between 0 and {width}, the width of ids")
        padded = np.empty((rows, width + 1), np.int64)
        padded[:, :width] = ids
        if self._end_token:
            padded[np.arange(rows), lengths] = _END
            lengths = lengths + np.asarray(ended, bool)
        words = padded[np.arange(width + 1) < lengths[:, None]]
        return self._score(np.asarray(images, np.int64), words, lengths)

    def _score(
        self, images: Int[np.ndarray, "n"], words: Int[np.ndarray, "P"], lengths: Int[np.ndarray, "n"]
    ) -> Float[np.ndarray, "n"]:
        n, known_images = len(lengths), len(self._reference_counts)
        if images.shape != (n,):
            raise ValueError(f"got {images.size} images for {n} captions")
        if n and not 0 <= images.min() <= images.max() < known_images:
            raise IndexError(f"images must lie between 0 and {known_images - 1}")
        if len(words) == 0:
            return np.zeros(n)
        caption, order, gram, count = self._count(words, lengths)
        weight = count * self._idf[gram]
        vector = caption * _ORDERS + order
        inverse_norm = _inverse_norms(vector, weight, n * _ORDERS)[vector]

        key = gram * known_images + images[caption]
        row = self._row_keys.searchsorted(key)
        hit = np.flatnonzero(self._row_keys[row] == key)
        start = self._row_starts[row[hit]]
        size = self._row_starts[row[hit] + 1] - start
        # One term for each reference that shares the n-gram.
        entry = np.repeat(start - np.cumsum(size) + size, size) + np.arange(size.sum())
        hit = np.repeat(hit, size)
        caption = caption[hit]
        # pycocoevalcap measures length in bigrams. That differs only for empty captions, which match nothing.
        gap = lengths[caption] - self._reference_lengths[self._owners[entry]]
        terms = np.minimum(weight[hit], self._weights[entry]) * self._scaled_weights[entry]
        terms *= inverse_norm[hit] * np.exp(gap * gap / (-2 * _SIGMA**2))
        return np.bincount(caption, terms, n) * (10 / _ORDERS) / self._reference_counts[images]

    def _count(
        self, words: Int[np.ndarray, "P"], lengths: Int[np.ndarray, "n"]
    ) -> tuple[Int[np.ndarray, "terms"], ...]:
        """(caption, order, n-gram id, count) for each distinct n-gram of each caption."""
        caption, left = _positions(lengths)
        known = np.minimum(words, self._radix - 1)
        radix = words.max() + 1
        # `local` tells this batch's n-grams apart, which `grams` cannot do for those that no reference has.
        at, local, grams, found = np.arange(len(words)), words, known, []
        for order in range(_ORDERS):
            if order:
                fits = left[at] > order
                at = at[fits]
                local = local[fits] * radix + words[at + order]
                grams = grams[fits] * self._radix + known[at + order]
            # Stable, so that a caption's repeats of an n-gram end up side by side.
            by_gram = local.argsort(kind="stable")
            at, local, grams = at[by_gram], local[by_gram], grams[by_gram]
            owner = caption[at]
            new = np.ones(len(at) + 1, bool)
            new[1:-1] = local[1:] != local[:-1]
            local = new[:-1].cumsum()
            new[1:-1] |= owner[1:] != owner[:-1]
            if order:
                table = self._tables[order - 1]
                rank = table.searchsorted(grams)
                grams = np.where(table[rank] == grams, rank, len(table) - 1)
            edges = new.nonzero()[0]
            first = edges[:-1]
            ids = grams[first] + self._first_ids[order]
            found.append((owner[first], np.full(len(first), order), ids, edges[1:] - first))
        return tuple(map(np.concatenate, zip(*found, strict=True)))


def _lengths(captions: Sequence[Sequence[str]]) -> Int[np.ndarray, "n"]:
    if any(isinstance(caption, str) for caption in captions):
        raise TypeError("CiderD takes each caption as a list of words, not as a string: tokenize it first")
    return np.fromiter(map(len, captions), np.int64, len(captions))


def _positions(lengths: Int[np.ndarray, "n"]) -> tuple[Int[np.ndarray, "P"], Int[np.ndarray, "P"]]:
    """For each word its caption, and how many words are left in that caption, itself included."""
    caption = np.repeat(np.arange(len(lengths)), lengths)
    return caption, lengths.cumsum()[caption] - np.arange(len(caption))


def _inverse_norms(
    vector: Int[np.ndarray, "terms"], weight: Float[np.ndarray, "terms"], vectors: int
) -> Float[np.ndarray, "vectors"]:
    norm = np.sqrt(np.bincount(vector, weight * weight, vectors))
    return 1 / np.where(norm > 0, norm, 1)
