"""CIDEr-D (Vedantam et al., 2015) in NumPy, fast enough to be a reward. It equals pycocoevalcap's "CIDEr".

Captions are short, so n-grams are counted by comparing every word with every other: an n-gram matches where
n words in a row do. Only document frequencies need a look-up, and only for n-grams of two images or more,
since all rarer ones weigh the same.

Axes: n captions, L their words, K references an image, M their words, O orders of n-gram, V words of a
vocabulary, P words laid end to end. Scoring keeps n last, so that NumPy's inner loops are long.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

_ORDERS = 4
_SIGMA = 6.0
_GOLDEN = np.uint32(0x9E3779B1)  # Fibonacci hashing, in the 32 bits that a device has too.
_END = 0  # Words count from 1, so no text can spell the end token.
_PAST_CANDIDATE, _PAST_REFERENCE = -1, -2  # They differ, so that padding matches nothing.
_MOST_COMPARISONS = 1 << 21  # At once. It bounds memory, and keeps one long caption from slowing the rest.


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
        words = np.fromiter(map(numbering.__getitem__, itertools.chain.from_iterable(captions)), np.int32)
        if end_token:
            words = np.insert(words, lengths.cumsum(), _END)
            lengths = lengths + 1

        self._end_token = end_token
        self._ids = dict(numbering)
        self._radix = len(numbering) + 2  # The last digit stands for any word that no reference has.
        self._counts = counts
        self._first_reference = counts.cumsum() - counts
        self._lengths = lengths
        self._first_word = (lengths + 1).cumsum() - (lengths + 1)
        self._words = np.insert(words, lengths.cumsum(), _PAST_REFERENCE)
        self._weigh_references(words)

    def _weigh_references(self, words: Int[np.ndarray, "P"]) -> None:
        images, captions = len(self._counts), len(self._lengths)
        image_of = np.repeat(np.arange(images), self._counts)
        caption = np.repeat(np.arange(captions), self._lengths)
        ends = self._lengths.cumsum()
        self._inverse_norms = np.empty((_ORDERS, captions))
        # An n-gram's key is its prefix's slot and its last word. A word's slot is its id.
        self._tables: list[_Slots] = []
        self._squared_idfs: list[Float[np.ndarray, "slots"]] = []
        # `grams` numbers the n-gram that starts `at` each position, the rare ones too.
        at = np.arange(len(words))
        grams = words.astype(np.int64)
        slots = np.arange(self._radix)
        kinds = slots
        for order in range(_ORDERS):
            if order:
                fits = at + order < ends[caption]
                at, caption = at[fits], caption[fits]
                kinds, grams = np.unique(grams[fits] * self._radix + words[at + order], return_inverse=True)
            pairs, count = np.unique(grams * captions + caption, return_counts=True)
            gram, owner = np.divmod(pairs, captions)
            is_new_image = np.diff(gram * images + image_of[owner], prepend=-1) > 0
            frequency = np.bincount(gram[is_new_image], minlength=len(kinds))
            squared_idf = np.log(images / np.maximum(frequency, 1)) ** 2
            self._inverse_norms[order] = _inverse_root(np.bincount(owner, count**2 * squared_idf[gram], captions))
            if order:
                common = np.flatnonzero(frequency > 1)  # So are their prefixes, which therefore have slots.
                prefix, last = np.divmod(kinds[common], self._radix)
                table = _Slots(slots[prefix] * self._radix + last)
                by_slot = common[table.order]
                slots = np.empty(len(kinds), np.int64)
                slots[by_slot] = np.arange(len(by_slot))
                squared_idf = squared_idf[by_slot]
                self._tables.append(table)
            self._squared_idfs.append(squared_idf)

    def word_ids(self, words: Sequence[str]) -> Int[np.ndarray, "V"]:
        """Returns the ids that `score_ids` takes. Map a whole vocabulary in one call.

        Words that no reference has match nothing. Each gets an id of its own within the call, because a
        repeated word weighs more in a caption's norm than two different ones.
        """
        unseen: defaultdict[str, int] = defaultdict(itertools.count(self._radix - 1).__next__)
        return np.array([self._ids.get(word) or unseen[word] for word in words], np.int64)

    def score(
        self, images: Sequence[int], candidates: Sequence[Sequence[str]], ended: Bool[np.ndarray, "n"] | None = None
    ) -> Float[np.ndarray, "n"]:
        """Returns the score of each tokenized candidate against the references of the image at that index."""
        lengths = _lengths(candidates)
        filled = np.arange(lengths.max(initial=0)) < lengths[:, None]
        ids = np.zeros(filled.shape, np.int32)
        ids[filled] = self.word_ids(list(itertools.chain.from_iterable(candidates)))
        return self.score_ids(np.asarray(images), ids, lengths, np.ones(len(lengths), bool) if ended is None else ended)

    def score_ids(
        self,
        images: Int[np.ndarray, "n"],
        ids: Int[np.ndarray, "n L"],
        lengths: Int[np.ndarray, "n"],
        ended: Bool[np.ndarray, "n"],
    ) -> Float[np.ndarray, "n"]:
        """Computes `score` for padded rows of `word_ids`.

        `lengths` leaves out the end token, and entries past it are ignored. A caption that was cut at the
        length limit has not `ended`, and gets no end token.
        """
        images, ids, lengths = np.asarray(images), np.asarray(ids), np.asarray(lengths, np.int64)
        n, width = ids.shape
        if images.shape != (n,):
            raise ValueError(f"got {images.size} images for {n} captions")
        if n == 0:
            return np.zeros(0)
        if images.min() < 0 or images.max() >= len(self._counts):
            raise IndexError(f"images must lie between 0 and {len(self._counts) - 1}")
        if lengths.min() < 0 or lengths.max() > width:
            raise ValueError(f"lengths must lie between 0 and {width}, the width of ids")
        words = np.full((width + _ORDERS, n), _PAST_CANDIDATE, np.int32)
        np.copyto(words[:width], ids.T, "unsafe", np.arange(width)[:, None] < lengths)
        if self._end_token:
            words[lengths, np.arange(n)] = np.where(ended, _END, _PAST_CANDIDATE)
            lengths = lengths + np.asarray(ended, bool)
        return self._score(images, words, lengths)

    def _score(
        self, images: Int[np.ndarray, "n"], padded: Int[np.ndarray, "L+3 n"], lengths: Int[np.ndarray, "n"]
    ) -> Float[np.ndarray, "n"]:
        counts = self._counts[images]
        ranks = np.arange(counts.max())[:, None]
        # An image with fewer references repeats its last one, with no weight.
        references = self._first_reference[images] + np.minimum(ranks, counts - 1)
        their_lengths = self._lengths[references]
        longest, their_longest = lengths.max(), their_lengths.max()
        if len(images) > 1 and longest * max(longest, their_longest) * references.size > _MOST_COMPARISONS:
            halves = slice(len(images) // 2), slice(len(images) // 2, None)
            return np.concatenate([self._score(images[s], padded[:, s], lengths[s]) for s in halves])

        words = np.ascontiguousarray(padded[:longest])
        positions = np.minimum(np.arange(their_longest)[:, None, None], their_lengths)
        their_words = self._words[self._first_word[references] + positions]
        ours = _occurrences(words, words[:, None])
        theirs = _occurrences(words, their_words)
        # Sums run over positions, where an n-gram that occurs c times is met c times.
        squared_idf = self._look_up(padded[: longest + _ORDERS - 1], lengths)
        inverse_norm = _inverse_root((squared_idf * ours[:, :, 0]).sum(1))
        clipped = np.multiply(np.minimum(ours, theirs), theirs, dtype=float)
        dots = np.einsum("olkn,oln->okn", clipped, squared_idf / np.maximum(ours[:, :, 0], 1))
        cosines = np.einsum("okn,okn,on->kn", dots, self._inverse_norms[:, references], inverse_norm)
        # pycocoevalcap measures length in bigrams. That differs only for empty captions, which match nothing.
        penalty = np.exp((lengths - their_lengths) ** 2 / (-2 * _SIGMA**2))
        return (cosines * penalty * (ranks < counts)).sum(0) * (10 / _ORDERS) / counts

    def _look_up(self, padded: Int[np.ndarray, "L+3 n"], lengths: Int[np.ndarray, "n"]) -> Float[np.ndarray, "O L n"]:
        """Returns the squared idf of the n-gram that starts at each position, and 0 where none fits."""
        n = len(lengths)
        longest = len(padded) - _ORDERS + 1
        fits = (np.arange(_ORDERS)[:, None] + np.arange(longest))[..., None] < lengths
        squared_idf = fits.reshape(_ORDERS, -1) * np.log(len(self._counts)) ** 2
        # Read as unsigned, padding is as unknown as an unknown word.
        words = np.minimum(padded.view(np.uint32), self._radix - 1).ravel().astype(np.int64)
        at = fits[0].ravel().nonzero()[0]
        slots = words[at]
        for order in range(_ORDERS):
            if order:
                found, slots = self._tables[order - 1].find(slots * self._radix + words[order * n :][at])
                at = at[found]
            squared_idf[order][at] = self._squared_idfs[order][slots]
        return squared_idf.reshape(fits.shape)


class _Slots:
    """A fixed hash table of distinct keys. It compares whole keys, so a collision never gives a wrong answer.

    A binary search would miss the cache at most of its steps, and this misses it twice.
    """

    def __init__(self, keys: Int[np.ndarray, "keys"]) -> None:
        bits = len(keys).bit_length() + 2
        self._shift = np.uint32(32 - bits)
        buckets = self._bucket(keys)
        sizes = np.bincount(buckets, minlength=1 << bits)
        self.order = buckets.argsort()  # Which of the keys is in each slot.
        self._starts = (sizes.cumsum() - sizes).astype(np.int32)
        self._window = np.arange(sizes.max(initial=1))[:, None]
        self._keys = np.append(keys[self.order], np.full(len(self._window), -1))

    def _bucket(self, keys: Int[np.ndarray, "keys"]) -> Int[np.ndarray, "keys"]:
        return (keys.astype(np.uint32) * _GOLDEN >> self._shift).astype(np.int64)

    def find(self, keys: Int[np.ndarray, "keys"]) -> tuple[Int[np.ndarray, "found"], Int[np.ndarray, "found"]]:
        """Returns the indices of the keys that are in the table, and their slots."""
        slots = self._starts[self._bucket(keys)] + self._window
        hits = (self._keys[slots] == keys).ravel().nonzero()[0]
        return hits % len(keys), slots.ravel()[hits]


def _occurrences(words: Int[np.ndarray, "L n"], others: Int[np.ndarray, "M K n"]) -> Int[np.ndarray, "O L K n"]:
    """Counts how often the n-gram that starts at each of `words` occurs in each of `others`."""
    same = (words[:, None, None] == others).view(np.uint8)
    counts = np.zeros((_ORDERS, len(words), *others.shape[1:]), np.min_scalar_type(len(others)))
    for order in range(_ORDERS):
        if order:
            same = same[:-1, :-1] & same[1:, 1:]
        np.add.reduce(same, axis=1, dtype=counts.dtype, out=counts[order, : len(same)])
    return counts


def _lengths(captions: Sequence[Sequence[str]]) -> Int[np.ndarray, "n"]:
    if any(isinstance(caption, str) for caption in captions):
        raise TypeError("CiderD takes each caption as a list of words, not as a string: tokenize it first")
    return np.fromiter(map(len, captions), np.int64, len(captions))


def _inverse_root(squares: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Returns the norms from their squares, such that a vector of zeros has a cosine of 0."""
    return 1 / np.sqrt(np.where(squares > 0, squares, 1))
