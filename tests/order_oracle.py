"""The order in plain Python, one sample at a time, as the manual states it."""

import hashlib
import json
import math
from collections import deque
from fractions import Fraction
from itertools import count, islice

import numpy as np

from stepfeed.sampling.credits import round_weights

Q = 10**12
BLIND = object()  # stands before each window, and at the end of the last on a finished store


def key_of(*parts):
    return int.from_bytes(
        hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest(), "little"
    )


def word(key, counter):
    z = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def below(random, bound):
    return (random >> 32) * bound >> 32


def shuffled_item(key, length, position):
    epoch, item = divmod(position, length)
    key = word(key, epoch)
    if length <= 256:
        deck = []
        for card in range(length):
            other = below(word(key, card), card + 1)
            deck.append(card)
            deck[card], deck[other] = deck[other], card
        return deck[item]
    height = math.isqrt(length - 1) + 1
    width = -(-length // height)
    while True:
        row, column = divmod(item, width)
        for turn in range(3):
            row = (row + below(word(key, column * 8 + 2 * turn), height)) % height
            column = (column + below(word(key, row * 8 + 2 * turn + 1), width)) % width
        if (item := row * width + column) < length:
            return item


def pieces_of(sizes, rows, max_length, oversize):
    for row in rows:
        size = int(sizes[row])
        if max_length is None or size <= max_length:
            yield row, 0, size
        elif oversize == "truncate":
            yield row, 0, max_length
        elif oversize == "split":
            for start in range(0, size - 1, max_length - 1):
                yield row, start, min(start + max_length, size)


def epochs_of(recipe, name):
    source = recipe.sources[name]
    rows = range(len(source.data))
    pieces = list(pieces_of(source.data.sizes, rows, recipe.max_length, recipe.oversize))
    epochs = source.epochs or (None if recipe.steps else 1)
    stop = epochs and max(1, math.floor(epochs * len(pieces) + 1e-4))
    key = key_of("shuffle", recipe.seed, name)
    for position in islice(count(), stop):
        item = (
            shuffled_item(key, len(pieces), position) if recipe.shuffle else position % len(pieces)
        )
        yield name, *pieces[item], position // len(pieces)


def windows_of(recipe, name):
    store, window = recipe.sources[name].data, recipe.sources[name].window
    first = window.min_episodes or window.episodes
    for index in islice(count(), window.count):
        yield BLIND
        end = window.start + first + index * window.stride
        if end > store.episode_count():
            return
        reach = (
            window.episodes(end - window.start) if callable(window.episodes) else window.episodes
        )
        rows = store.episode_rows(max(window.start, end - reach), end)
        pieces = list(pieces_of(store.sizes, rows, recipe.max_length, recipe.oversize))
        key = key_of("window", recipe.seed, name, index)
        for position in range(window.samples or len(pieces)):
            yield name, *pieces[shuffled_item(key, len(pieces), position)], index


def size_of(sample):
    return sample[3] - sample[2]


class Oracle:
    def __init__(self, recipe):
        self.recipe = recipe
        self.names = sorted(recipe.sources)
        self.streams = {
            name: (windows_of if recipe.sources[name].window else epochs_of)(recipe, name)
            for name in self.names
        }
        self.ahead = {name: deque(islice(self.streams[name], 1)) for name in self.names}
        self.credits = dict.fromkeys(self.names, 0)

    def steps(self):
        for index in islice(count(), self.recipe.steps):
            if not (step := self.step(index)):
                return
            yield step

    def step(self, index):
        tokens, samples = self.recipe.tokens_per_step, self.recipe.samples_per_step
        tokens, samples = (each(index) if callable(each) else each for each in (tokens, samples))
        step = []
        while any((weights := self.weights(index)).values()) and len(step) != samples:
            name = self.choose(weights)
            sample = self.ahead[name][0]
            if tokens and step and (sample is BLIND or sum(map(size_of, [*step, sample])) > tokens):
                break
            if sample is BLIND:
                self.advance(name)
                if not self.ahead[name]:
                    continue
            step.append(sample := self.ahead[name][0])
            self.advance(name)
            for other in self.names:
                self.credits[other] += (weights[other] - Q * (other == name)) * self.measure(sample)
        return step

    def advance(self, name):
        self.ahead[name] = deque(islice(self.streams[name], 1))

    def measure(self, sample):
        by = self.recipe.blend.by
        if sample is BLIND or by == "samples":
            return 1
        return size_of(sample) if by == "tokens" else max(size_of(sample) - 1, 0)

    def weights(self, index):
        """Round the live weights, and share out the credit of sources that have ended."""
        given = [self.recipe.sources[name].weight for name in self.names]
        given = [weight(index) if callable(weight) else weight for weight in given]
        live = [
            weight if self.ahead[name] else 0
            for name, weight in zip(self.names, given, strict=True)
        ]
        weights = dict(zip(self.names, round_weights(np.array(live, float)).tolist(), strict=True))
        for name in self.names if any(live) else ():
            if not self.ahead[name]:
                credit, self.credits[name] = self.credits[name], 0
                gains = {other: weights[other] * credit // Q for other in self.names}
                gains[max(self.names, key=weights.get)] += credit - sum(gains.values())
                self.credits = {other: self.credits[other] + gains[other] for other in self.names}
        return weights

    def choose(self, weights):
        def priority(name):
            credit, size = self.credits[name], self.measure(self.ahead[name][0])
            due = max(0, math.ceil(Fraction(-credit, weights[name])))
            return due, math.ceil(Fraction(Q * size - credit, weights[name])), name

        return min(filter(weights.get, self.names), key=priority)
