"""A recipe's steps, as sample ids."""

import logging
from collections.abc import Iterator
from threading import Event

import numpy as np

from stepfeed._samples import Samples
from stepfeed._types import Ints
from stepfeed.errors import SettingError, suggest
from stepfeed.order.measures import Measure, choose_scale
from stepfeed.order.mixer import Mixer
from stepfeed.order.place import Cut, Place
from stepfeed.order.sources import open_sources
from stepfeed.order.steering import Steering
from stepfeed.order.stretches import ENDLESS, first_stretch
from stepfeed.order.windows import NotReadyError, Slider, WindowView
from stepfeed.recipe.model import Recipe
from stepfeed.sampling.credits import Credits

_REPLAYED_AT_ONCE = 2**14  # samples; more would leave the processor's cache


class RanOutError(SettingError):
    """The data ends before `steps`."""


class Order:
    """Gives the steps that follow any place. Going on from the last place given is fastest.

    Methods that take an event, `closed`, wait for windows until it is set. Without one they do
    not wait. Both raise `NotReadyError` when they give up.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.sources = sources = open_sources(recipe)
        self.recipe = recipe
        self.names = tuple(source.name for source in sources)
        self.measures = [Measure(source) for source in sources]
        self.steering = Steering(recipe, self.names, self.measures)
        self._sliders = {
            number: Slider(source, source.spec.window)
            for number, source in enumerate(sources)
            if source.spec.window is not None
        }
        self.start = Place(
            step=0,
            tokens=0,
            given=np.zeros((len(sources), 3), np.int64),
            credits=Credits.of([0] * len(sources)),
            stretches=tuple(map(first_stretch, sources)),
            scale=choose_scale(recipe.blend.by, self.measures),
        )
        self._mixer: Mixer | None = None
        self._explained_end: int | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_mixer": None}

    def after(self, place: Place, closed: Event | None = None, steps: int = 1) -> Cut | None:
        """Return from one to `steps` steps after `place`, or None at the run's end."""
        left = (self.recipe.steps or ENDLESS) - place.step
        if left <= 0:
            return None
        weights, size, steps = self.steering.at(place.step, place.tokens, min(steps, left))
        mixer, self._mixer = self._mixer, None
        if mixer is None or mixer.place is not place:
            mixer = Mixer(self.sources, self.measures, self._sliders, place)
        cut = mixer.cut(weights, size, steps, closed)
        if cut is None:
            self._explain_end(place)
        else:
            self._mixer = mixer
        return cut

    def replay(
        self, place: Place, stop: int = ENDLESS, closed: Event | None = None
    ) -> Iterator[Cut]:
        """Yield the steps from `place` to step `stop` or the run's end, many at a time."""
        steps = 1
        while place.step < stop:
            try:
                cut = self.after(place, closed, min(steps, stop - place.step))
            except NotReadyError:
                if steps == 1:
                    raise
                steps = 1  # some of those steps may be there
                continue
            if cut is None:
                return
            yield cut
            place = cut.after
            steps = max(
                1, min(2 * len(cut.ends), len(cut.ends) * _REPLAYED_AT_ONCE // len(cut.samples))
            )

    def advance(self, place: Place, stop: int = ENDLESS, closed: Event | None = None) -> Place:
        """Return the place just before step `stop`, or the run's end if that comes first."""
        for cut in self.replay(place, stop, closed):
            place = cut.after
        return place

    def may_be_drawn(self, source: int) -> bool:
        return self.sources[source].spec.weight != 0

    def is_over(self, place: Place) -> bool:
        """Return whether the run is known to have no step after `place`."""
        if self.recipe.steps is not None:
            return place.step >= self.recipe.steps
        return all(place.has_ended(s) or not self.may_be_drawn(s) for s in range(len(self.names)))

    def window(self, name: str, index: int) -> WindowView:
        windowed = {self.names[number]: slider for number, slider in self._sliders.items()}
        if name not in windowed:
            advice = suggest(name, windowed) if windowed else "give a source a `window`"
            raise SettingError(f"no source with a window is named {name!r}: {advice}")
        return windowed[name].view(index)

    def targets(self, samples: Samples) -> Ints:
        targets = np.empty(len(samples), np.int64)
        for source, where in samples.by_source():
            _, rows, starts, stops, _ = samples.table.take(where, axis=0).T.copy()
            targets[where] = self.sources[source].targets(rows, starts, stops)
        return targets

    def _explain_end(self, place: Place) -> None:
        weights = self.steering.at(place.step, place.tokens)[0]
        paused = [
            repr(name)
            for number, name in enumerate(self.names)
            if number in self.steering.scheduled
            and not weights[number]
            and not place.has_ended(number)
        ]
        why = f"; {', '.join(paused)} still had data, but a weight of 0" if paused else ""
        if place.step == 0 and not weights.any():
            raise SettingError("every weight is 0 at step 0: raise at least one")
        if self.recipe.steps is not None:
            raise RanOutError(
                f"the data runs out after {place.step:,} steps, but steps is {self.recipe.steps:,}"
                f"{why}: lower steps or leave it out, or give a source more epochs or windows"
            )
        if paused and place.step != self._explained_end:  # `len` and prefetch come here too
            self._explained_end = place.step
            logging.getLogger("stepfeed").warning(
                f"stepfeed: the run ends at step {place.step:,}{why}"
            )
