"""A running batch: which sequence has which slot of the KV cache, and how large that cache is."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Sequence

import numpy as np

from sft.inference.programs import Programs, Shape
from sft.inference.sequence import TokenSequence
from sft.inference.sizes import Sizes
from sft.models.cache import Cache

# A list's slots are counted for replies of this length. If its replies outgrow the memory, they go on in fewer.
USUAL_REPLY = 256
# A prefix is copied from another slot if that saves this many tokens.
LEAST_COPY = 16
# An open batch takes this many times more slots when it needs more, and shrinks once it is this many times too large.
OPEN_GROWTH = 4


class Batch:
    """A batch is made for a list of requests that are all known, or it is open to any that come.

    A list keeps its shapes, prefills several slots at once, and may share `prefix`. An open batch grows and shrinks,
    and prefills one slot at a time. In both, a new sequence starts from the longest prefix that any slot holds.
    """

    def __init__(
        self, programs: Programs, sizes: Sizes, sequences: Sequence[TokenSequence], is_list: bool, prefix_length: int
    ) -> None:
        self._programs, self._sizes, self.is_list, self.prefix_length = programs, sizes, is_list, prefix_length
        mixers = {layer.mixer for layer in programs.spec.layers}
        self._can_rewind = all(mixer.can_rewind for mixer in mixers)
        self._switch_length = programs.spec.switch_length
        self.prefix: Cache | None = None
        """The KV cache of the tokens that all sequences begin with. Slots hold the tokens after them."""
        self.waiting = deque(sorted(sequences, key=lambda x: len(x.tokens)) if is_list else sequences)
        self.active: dict[int, TokenSequence] = {}
        """By slot, oldest first."""
        self._held: dict[int, TokenSequence] = {}
        """The sequence whose tokens each slot holds, also after it has finished."""
        self._most_slots = sizes.most_slots(1)
        if is_list:
            longest = len(self.waiting[-1].tokens) - prefix_length
            reply = min(max(x.request.sampling.max_new_tokens for x in sequences), USUAL_REPLY)
            self._most_slots = sizes.shape(len(sequences), longest + reply).slots
            self.shape = Shape(self._most_slots, sizes.capacity(longest))
            self._median_length = len(self.waiting[len(sequences) // 2].tokens) - prefix_length
        else:
            self.shape = self._wanted_shape()[1]
        self.states = programs.empty(self.shape)

    def remove(self, sequence: TokenSequence) -> None:
        self.active = {slot: other for slot, other in self.active.items() if other is not sequence}
        if sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> None:
        """Makes room for the next step, and gives slots to waiting sequences."""
        count, wanted = self._wanted_shape()
        shape = self._next_shape(wanted)
        if shape != self.shape or count < len(self.active):
            self._resize(shape, count)
        joining = list(itertools.islice(self.waiting, max(count - len(self.active), 0)))
        prefills = len(joining)
        if self.is_list and joining:
            # Slots are filled once there are enough for a whole prefill step.
            whole_step = min(self._prefill_size()[0] * self._sizes.replicas, len(self.waiting))
            prefills = whole_step if self.shape.slots - len(self.active) >= whole_step else 0
        # The further replies to a prompt wait while it is computed, and then join with nothing to prefill.
        for sequence in joining:
            if prefills and self._admit(sequence):
                self.waiting.remove(sequence)
                if sequence.uncached > 1:
                    prefills -= 1
            elif not (prefills and self.is_list):
                break

    def next_prefill(self) -> tuple[list[int], int] | None:
        """The slots and the width of a prefill step, if one is due. Each replica takes part with equally many slots."""
        prefilling = [slot for slot, sequence in self.active.items() if sequence.uncached > 1]
        if not prefilling:
            return None
        rows, width = self._prefill_size(self.active[prefilling[0]])
        return self._of_each_replica(prefilling, rows), width

    def _prefill_size(self, first: TokenSequence | None = None) -> tuple[int, int]:
        """Slots for each replica, and tokens for each slot."""
        attended = self.prefix_length + self.shape.capacity
        if first and not self.is_list:
            return 1, self._sizes.width(len(first.tokens) - min(first.reused, first.cached), attended)
        width = self._sizes.width(self._median_length, attended)
        return self._sizes.prefill_rows(width, self.shape, attended), width

    def _wanted_shape(self) -> tuple[int, Shape]:
        """How many of the oldest sequences fit in memory together, and the smallest cache for them."""
        count, length = 0, 0 if self.is_list else self._sizes.least_open_capacity
        for sequence in itertools.islice(itertools.chain(self.active.values(), self.waiting), self._most_slots):
            needed = min(len(sequence.tokens) + self._sizes.decode_tokens, sequence.greatest_length) - 1
            longest = max(length, needed - self.prefix_length)
            if count >= self._sizes.most_slots(longest):
                break
            count, length = count + 1, longest
        return count, self._sizes.shape(count, length, 2 if self.is_list else OPEN_GROWTH)

    def _next_shape(self, wanted: Shape) -> Shape:
        """Another shape is another program to compile, so a cache that is a little too large stays."""
        larger = Shape(*map(max, self.shape, wanted))
        if larger.slots > self._sizes.most_slots(larger.capacity):
            return wanted
        is_too_large = np.prod(larger) >= OPEN_GROWTH * np.prod(wanted)
        return wanted if is_too_large and self.waiting and not self.is_list else larger

    def _resize(self, shape: Shape, count: int) -> None:
        """Keeps the `count` oldest active sequences. The others wait again, and their tokens are computed anew."""
        staying = list(self.active)[:count]
        finished = [slot for slot in self._held if slot not in self.active]
        if self.waiting:
            finished.sort(key=lambda slot: -self._reusable(self.waiting[0], self._held[slot]))
        kept = self._of_each_replica([*staying, *finished], shape.slots // self._sizes.replicas)
        self.states = self._programs.take(self.states, kept, shape)

        new_slots = {old: new for new, old in reversed(list(enumerate(kept)))}
        moved = {old: new_slots[old] for old in (*staying, *finished) if old in new_slots}
        self.waiting.extendleft(reversed([x for slot, x in self.active.items() if slot not in moved]))
        self.active = {moved[slot]: x for slot, x in self.active.items() if slot in moved}
        self._held, self.shape = {new: self._held[old] for old, new in moved.items()}, shape
        for sequence in self._held.values():
            if sequence.cached > self.prefix_length + shape.capacity:
                sequence.cached = self.prefix_length + (shape.capacity if self._can_rewind else 0)

    def _of_each_replica(self, preferred: Iterable[int], count: int) -> list[int]:
        """`count` slots of each replica: its first `preferred` ones, then its others, and then repeats."""
        ranks, chosen = {slot: rank for rank, slot in enumerate(preferred)}, []
        for replica in range(self._sizes.replicas):
            ordered = sorted(self._slots_of(replica), key=lambda slot: ranks.get(slot, len(ranks)))
            chosen += itertools.islice(itertools.cycle(sorted(ordered[:count])), count)
        return chosen

    def _slots_of(self, replica: int) -> range:
        size = self.shape.slots // self._sizes.replicas
        return range(replica * size, (replica + 1) * size)

    def _admit(self, sequence: TokenSequence) -> bool:
        """Gives the sequence a slot. False if it had better wait for a prefix that is being computed."""
        replica = self._replica_for(sequence)
        slots = self._slots_of(replica)
        held = {slot: self._held[slot] for slot in slots if slot in self._held}
        reusable = dict.fromkeys(slots, self.prefix_length)
        reusable |= {slot: self._reusable(sequence, other) for slot, other in held.items()}
        source = max(slots, key=reusable.__getitem__)
        prefilling = [other for slot, other in held.items() if slot in self.active and other.uncached > 1]
        if self._can_rewind and any(self._common(sequence, x) >= reusable[source] + LEAST_COPY for x in prefilling):
            return False

        def cost(slot: int) -> tuple[int, int]:
            """The slot that loses the fewest cached tokens is taken, since a conversation may come back for them."""
            return held[slot].cached - reusable[slot] if slot in held else 0, -reusable[slot]

        slot = min((slot for slot in slots if slot not in self.active), key=cost)
        if reusable[source] >= reusable[slot] + LEAST_COPY:
            self._copy(replica, source, slot)
            reusable[slot] = reusable[source]
        sequence.cached = sequence.reused = reusable[slot]
        self.active[slot] = self._held[slot] = sequence
        return True

    def _replica_for(self, sequence: TokenSequence) -> int:
        """One that has the same prompt and a free slot, or else the one with the fewest sequences."""
        size = self.shape.slots // self._sizes.replicas
        loads = Counter(slot // size for slot in self.active)
        for slot, other in self.active.items():
            if loads[slot // size] < size and other.request.tokens == sequence.request.tokens:
                return slot // size
        return min(range(self._sizes.replicas), key=loads.__getitem__)

    def _common(self, sequence: TokenSequence, other: TokenSequence) -> int:
        """How many first tokens have the same keys and values in both."""
        is_alike = (len(sequence.tokens) > self._switch_length) == (len(other.tokens) > self._switch_length)
        return sequence.common_length(other) if is_alike else 0

    def _reusable(self, sequence: TokenSequence, other: TokenSequence) -> int:
        """How many of the sequence's tokens are cached if it takes over the slot of `other`."""
        common = min(self._common(sequence, other), other.cached)
        return common if self._can_rewind or common == other.cached else self.prefix_length

    def _copy(self, replica: int, source: int, target: int) -> None:
        """The other replicas copy a slot onto itself."""
        sources = [self._slots_of(other)[0] for other in range(self._sizes.replicas)]
        targets = [*sources]
        sources[replica], targets[replica] = source, target
        part = self._programs.take(self.states, sources, self.shape._replace(slots=len(sources)))
        self.states = self._programs.put(self.states, targets, part, self.shape)
